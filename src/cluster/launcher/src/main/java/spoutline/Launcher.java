package spoutline;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.InputStream;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.storm.StormSubmitter;
import org.apache.storm.generated.NotAliveException;
import org.apache.storm.generated.StormTopology;
import org.apache.storm.shade.net.minidev.json.JSONValue;
import org.apache.storm.topology.BoltDeclarer;
import org.apache.storm.topology.TopologyBuilder;

/** Submits the topology that this jar describes: {@code storm jar JAR spoutline.Launcher [NAME]}. */
public final class Launcher {
    /** The configuration key under which child processes and {@link Admin} read the layout. */
    static final String LAYOUT_KEY = "spoutline.layout";
    /** Tells the program that it is Storm's child. */
    private static final Map<String, String> ENVIRONMENT = Map.of("SPOUTLINE_CHILD", "1");

    private Launcher() {}

    /**
     * Returns once Nimbus has accepted the topology.
     *
     * @param args optionally, the name to submit it under; the default is the topology's name
     */
    public static void main(String[] args) {
        Admin.withNimbus(nimbus -> {
            Map<?, ?> description;
            try (InputStream json = Launcher.class.getResourceAsStream("topology.json")) {
                description = (Map<?, ?>) JSONValue.parseWithException(new String(json.readAllBytes(), UTF_8));
            }
            Map<?, ?> layout = (Map<?, ?>) description.get("layout");
            String name = args.length > 0 ? args[0] : (String) layout.get("name");
            try {
                String advice = nimbus.getTopologySummaryByName(name).get_status().equals("KILLED")
                    ? "is still being shut down; wait, or choose another name"
                    : "is already running; kill it first, or choose another name";
                throw new IllegalStateException("a topology named `" + name + "` " + advice);
            } catch (NotAliveException notRunning) {
                Map<String, Object> conf = new HashMap<>();
                ((Map<?, ?>) description.get("conf")).forEach((key, value) -> conf.put((String) key, value));
                conf.put(LAYOUT_KEY, JSONValue.toJSONString(layout));
                String[] command = ((List<?>) description.get("command")).toArray(String[]::new);
                StormSubmitter.submitTopology(name, conf, build(layout, command));
            }
        });
    }

    private static StormTopology build(Map<?, ?> layout, String[] command) {
        TopologyBuilder builder = new TopologyBuilder();
        for (Map<?, ?> piece : asObjectList(layout.get("pieces"))) {
            String name = (String) piece.get("name");
            Number tasks = (Number) piece.get("tasks");
            String[] streams =
                findCuts(layout, "from", name).stream().map(cut -> cut.get("stream")).toArray(String[]::new);
            List<Map<?, ?>> inputs = findCuts(layout, "to", name);
            if (inputs.isEmpty()) {
                RustSpout spout = new RustSpout(command, streams);
                spout.setEnv(ENVIRONMENT);
                builder.setSpout(name, spout, tasks).setMaxSpoutPending((Number) piece.get("max_pending"));
                continue;
            }
            RustBolt bolt = new RustBolt(command);
            bolt.setEnv(ENVIRONMENT);
            for (String stream : streams) {
                bolt.emits(stream, TaskIndexGrouping.FIELDS);
            }
            for (Map<?, ?> cut : inputs) {
                if (cut.get("receipts") instanceof Map<?, ?> receipts) {
                    bolt.emits((String) receipts.get("stream"), TaskIndexGrouping.FIELDS);
                }
            }
            BoltDeclarer declarer = builder.setBolt(name, bolt, tasks);
            for (Map<?, ?> cut : inputs) {
                declarer.customGrouping((String) cut.get("from"), (String) cut.get("stream"), new TaskIndexGrouping());
            }
            for (Map<?, ?> cut : findCuts(layout, "from", name)) {
                String receipts = (String) ((Map<?, ?>) cut.get("receipts")).get("stream");
                declarer.customGrouping((String) cut.get("to"), receipts, new TaskIndexGrouping());
            }
        }
        return builder.createTopology();
    }

    private static List<Map<?, ?>> findCuts(Map<?, ?> layout, String end, String piece) {
        return asObjectList(layout.get("cuts")).stream().filter(cut -> piece.equals(cut.get(end))).toList();
    }

    private static List<Map<?, ?>> asObjectList(Object array) {
        return ((List<?>) array).stream().<Map<?, ?>>map(object -> (Map<?, ?>) object).toList();
    }
}
