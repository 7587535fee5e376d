package spoutline;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.storm.multilang.BoltMsg;
import org.apache.storm.multilang.ISerializer;
import org.apache.storm.multilang.NoOutputException;
import org.apache.storm.multilang.ShellMsg;
import org.apache.storm.multilang.SpoutMsg;
import org.apache.storm.shade.net.minidev.json.JSONValue;
import org.apache.storm.task.TopologyContext;
import org.slf4j.LoggerFactory;

/**
 * Storm's JSON multilang protocol, with three changes.
 *
 * <p>A message with a {@code bytes} count is followed by that many raw bytes, which are its tuple's last value. Output
 * that precedes the child's handshake is logged. Emitted values are converted to types that Kryo can serialize.
 */
public final class MultilangSerializer implements ISerializer {
    private static final long serialVersionUID = 1;
    private static final byte[] END = "\nend\n".getBytes(UTF_8);
    private static final String CHILD_EXITED = "The spoutline child has exited. ";

    private final transient ByteArrayOutputStream line = new ByteArrayOutputStream();
    private transient OutputStream out;
    private transient InputStream in;
    /** Whether tuples are encoded batches, as opposed to the JSON values of a Java topology. */
    private boolean usesEncodedBatches;

    @Override
    public void initialize(OutputStream toChild, InputStream fromChild) {
        out = new BufferedOutputStream(toChild, 1 << 16);
        in = new BufferedInputStream(fromChild);
    }

    @Override
    public Number connect(Map<String, Object> conf, TopologyContext context) throws IOException, NoOutputException {
        usesEncodedBatches = conf.containsKey(Launcher.LAYOUT_KEY);
        write(Map.of("pidDir", context.getPIDDir(), "conf", conf, "context", context), null);
        String text = readLine();
        for (; !text.startsWith("{\"pid\":"); text = readLine()) {
            if (!text.isEmpty()) {
                LoggerFactory.getLogger(context.getThisComponentId()).info(text);
            }
        }
        return (Number) parseMessage(text).get("pid");
    }

    @Override
    public void writeBoltMsg(BoltMsg tuple) throws IOException {
        Map<String, Object> message = new HashMap<>();
        message.put("id", tuple.getId());
        message.put("comp", tuple.getComp());
        message.put("stream", tuple.getStream());
        List<Object> values = tuple.getTuple();
        if (usesEncodedBatches && values.size() == 2 && values.get(1) instanceof byte[] bytes) {
            message.put("bytes", bytes.length);
            write(message, bytes);
        } else {
            message.put("tuple", values);
            write(message, null);
        }
    }

    @Override
    public void writeSpoutMsg(SpoutMsg command) throws IOException {
        write(Map.of("command", command.getCommand(), "id", command.getId()), null);
    }

    @Override
    public void writeTaskIds(List<Integer> tasks) throws IOException {
        write(tasks, null);
    }

    @Override
    public ShellMsg readShellMsg() throws IOException, NoOutputException {
        Map<?, ?> message = parseMessage(readLine());
        ShellMsg parsed = new ShellMsg();
        parsed.setCommand((String) message.get("command"));
        parsed.setId(message.get("id"));
        parsed.setMsg((String) message.get("msg"));
        parsed.setStream((String) message.get("stream"));
        parsed.setMetricName((String) message.get("name"));
        parsed.setMetricParams(toKryoValue(message.get("params")));
        if (message.get("level") instanceof Number level) {
            parsed.setLogLevel(level.intValue());
        }
        if (message.get("anchors") instanceof List<?> anchors) {
            anchors.forEach(anchor -> parsed.addAnchor((String) anchor));
        }
        if (message.get("tuple") instanceof List<?> values) {
            List<Object> tuple = toKryoList(values);
            if (message.get("bytes") instanceof Number count) {
                byte[] bytes = new byte[count.intValue()];
                if (in.readNBytes(bytes, 0, bytes.length) < bytes.length) {
                    throw new NoOutputException(CHILD_EXITED);
                }
                tuple.add(bytes);
            }
            parsed.setTuple(tuple);
        }
        return parsed;
    }

    /** Converts to standard types: the parser picks number types by size, and has its own list and map classes. */
    private static Object toKryoValue(Object value) {
        if (value instanceof Integer number) {
            return number.longValue();
        } else if (value instanceof BigDecimal number) {
            return number.doubleValue();
        } else if (value instanceof List<?> list) {
            return toKryoList(list);
        } else if (value instanceof Map<?, ?> map) {
            Map<Object, Object> copy = new HashMap<>();
            map.forEach((key, entry) -> copy.put(key, toKryoValue(entry)));
            return copy;
        }
        return value;
    }

    private static List<Object> toKryoList(List<?> list) {
        List<Object> copy = new ArrayList<>(list.size() + 1);
        list.forEach(entry -> copy.add(toKryoValue(entry)));
        return copy;
    }

    private void write(Object message, byte[] bytes) throws IOException {
        out.write(JSONValue.toJSONString(message).getBytes(UTF_8));
        out.write(END);
        if (bytes != null) {
            out.write(bytes);
        }
        out.flush();
    }

    /** Parses a message, which the child always writes as one line, and reads the line that ends it. */
    private Map<?, ?> parseMessage(String text) throws IOException, NoOutputException {
        if (JSONValue.parse(text) instanceof Map<?, ?> message && readLine().equals("end")) {
            return message;
        }
        throw new IOException("The spoutline child sent an invalid message: " + text);
    }

    private String readLine() throws IOException, NoOutputException {
        line.reset();
        for (int next = in.read(); next != '\n'; next = in.read()) {
            if (next < 0) {
                throw new NoOutputException(CHILD_EXITED);
            }
            line.write(next);
        }
        return line.toString(UTF_8);
    }
}
