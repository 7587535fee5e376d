package spoutline;

import java.util.Map;
import org.apache.storm.spout.ShellSpout;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.IRichSpout;
import org.apache.storm.topology.OutputFieldsDeclarer;

/** Runs a piece of a spoutline topology that contains spouts. */
final class RustSpout extends ShellSpout implements IRichSpout {
    private static final long serialVersionUID = 1;

    private final String program;
    private final String[] streams;

    RustSpout(String[] command, String[] streams) {
        super(command);
        this.program = command[0];
        this.streams = streams;
    }

    @Override
    public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector collector) {
        super.open(ChildSetup.prepare(program, conf, context), context, collector);
    }

    @Override
    public void declareOutputFields(OutputFieldsDeclarer declarer) {
        for (String stream : streams) {
            declarer.declareStream(stream, TaskIndexGrouping.FIELDS);
        }
    }

    @Override
    public Map<String, Object> getComponentConfiguration() {
        return ChildSetup.getConfiguration();
    }
}
