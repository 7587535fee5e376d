package spoutline;

import java.util.HashMap;
import java.util.Map;
import org.apache.storm.task.OutputCollector;
import org.apache.storm.task.ShellBolt;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.IRichBolt;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.tuple.Fields;

/** A bolt that is a spoutline program. It emits integers as {@code Long}, and other numbers as {@code Double}. */
public final class RustBolt extends ShellBolt implements IRichBolt {
    private static final long serialVersionUID = 1;

    private final String program;
    private final HashMap<String, Fields> streams = new HashMap<>();

    /**
     * Creates a bolt with no output streams.
     *
     * @param command the program and its arguments; {@code ./name} is {@code resources/name} in the topology's jar
     */
    public RustBolt(String... command) {
        super(command);
        program = command[0];
    }

    /**
     * Declares an output stream.
     *
     * @param stream its name, such as {@code default}
     * @param fields the names of its fields
     * @return this bolt
     */
    public RustBolt emits(String stream, Fields fields) {
        streams.put(stream, fields);
        return this;
    }

    @Override
    public void prepare(Map<String, Object> conf, TopologyContext context, OutputCollector collector) {
        super.prepare(ChildSetup.prepare(program, conf, context), context, collector);
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {
        streams.forEach(declarer::declareStream);
    }

    @Override
    public Map<String, Object> getComponentConfiguration() {
        return ChildSetup.getConfiguration();
    }
}
