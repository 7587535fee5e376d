import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Map;
import org.apache.storm.Config;
import org.apache.storm.StormSubmitter;
import org.apache.storm.metric.LoggingMetricsConsumer;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.BasicOutputCollector;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.TopologyBuilder;
import org.apache.storm.topology.base.BaseBasicBolt;
import org.apache.storm.topology.base.BaseRichSpout;
import org.apache.storm.tuple.Fields;
import org.apache.storm.tuple.Tuple;
import org.apache.storm.tuple.Values;
import spoutline.RustBolt;

/** A Java topology around the {@code shell_bolt} example. It appends words, acks and fails to the file {@code args[0]}. */
public final class Words {
    private Words() {}

    public static void main(String[] args) throws Exception {
        TopologyBuilder builder = new TopologyBuilder();
        builder.setSpout("sentences", new Sentences(args[0]));
        builder.setBolt("split", new RustBolt("./shell_bolt").emits("default", new Fields("word", "index", "fraction")), 2)
            .shuffleGrouping("sentences");
        builder.setBolt("record", new Recorder(args[0]), 2).fieldsGrouping("split", new Fields("word"));
        Config conf = new Config();
        conf.setNumWorkers(2);
        conf.put(Config.TOPOLOGY_TICK_TUPLE_FREQ_SECS, 1);
        conf.registerMetricsConsumer(LoggingMetricsConsumer.class);
        StormSubmitter.submitTopology("words", conf, builder.createTopology());
    }

    static void record(String file, String line) {
        try {
            Files.writeString(Path.of(file), line + "\n", StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static final class Sentences extends BaseRichSpout {
        private static final long serialVersionUID = 1;
        /** The second is not a string, so the Rust bolt must fail it. */
        private static final Object[] SENTENCES = {"a naïve \"end\"", 7, "x yz"};
        private final String file;
        private transient SpoutOutputCollector collector;
        private int next;

        Sentences(String file) {
            this.file = file;
        }

        @Override
        public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector out) {
            collector = out;
        }

        @Override
        public void nextTuple() {
            if (next < SENTENCES.length) {
                collector.emit(new Values(SENTENCES[next]), next++);
            }
        }

        @Override
        public void ack(Object id) {
            record(file, "ack " + id);
        }

        @Override
        public void fail(Object id) {
            record(file, "fail " + id);
        }

        @Override
        public void declareOutputFields(OutputFieldsDeclarer declarer) {
            declarer.declare(new Fields("sentence"));
        }
    }

    static final class Recorder extends BaseBasicBolt {
        private static final long serialVersionUID = 1;
        private final String file;

        Recorder(String file) {
            this.file = file;
        }

        @Override
        public void execute(Tuple word, BasicOutputCollector out) {
            if (word.contains("word")) {
                record(file, word.getStringByField("word") + " " + word.getLongByField("index") + " " + word.getDoubleByField("fraction"));
            }
        }

        @Override
        public void declareOutputFields(OutputFieldsDeclarer declarer) {}
    }
}
