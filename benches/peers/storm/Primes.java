import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.storm.Config;
import org.apache.storm.StormSubmitter;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.OutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.TopologyBuilder;
import org.apache.storm.topology.base.BaseRichBolt;
import org.apache.storm.topology.base.BaseRichSpout;
import org.apache.storm.tuple.Fields;
import org.apache.storm.tuple.Tuple;
import org.apache.storm.tuple.Values;

/** The prime-number topology in Java, with acks. It runs the rounds that src/rounds.rs describes. */
public final class Primes {
    private Primes() {}

    /** Takes the topology's name, its folder and its number of workers. A name with "prompt" is tuned for latency. */
    public static void main(String[] args) throws Exception {
        TopologyBuilder builder = new TopologyBuilder();
        builder.setSpout("numbers", new Numbers(args[1]));
        // Of two tasks dealt numbers in turn, one would get every odd number.
        builder.setBolt("prime", new Tester(args[1], true), 3).shuffleGrouping("numbers", "primes");
        builder.setBolt("count", new Tester(args[1], false)).shuffleGrouping("numbers", "bare");
        Config conf = new Config();
        conf.setNumWorkers(Integer.parseInt(args[2]));
        conf.setMaxSpoutPending(20_000);
        conf.setMessageTimeoutSecs(900);
        conf.put(Config.TOPOLOGY_STATS_SAMPLE_RATE, 0.001);
        if (args[0].contains("prompt")) {
            conf.put(Config.TOPOLOGY_SPOUT_WAIT_PROGRESSIVE_LEVEL2_COUNT, 10);
        } else {
            conf.put(Config.TOPOLOGY_PRODUCER_BATCH_SIZE, 1_000);
            conf.put(Config.TOPOLOGY_TRANSFER_BATCH_SIZE, 400);
            conf.put(Config.TOPOLOGY_BOLT_WAIT_PROGRESSIVE_LEVEL2_COUNT, 10);
        }
        StormSubmitter.submitTopology(args[0], conf, builder.createTopology());
    }

    static void publish(Path file, String text) {
        try {
            Path draft = Files.writeString(file.resolveSibling("." + file.getFileName()), text);
            Files.move(draft, file, StandardCopyOption.ATOMIC_MOVE);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static final class Numbers extends BaseRichSpout {
        private static final long serialVersionUID = 1;
        private static final long NUDGE = -1;
        private final String folder;
        private transient SpoutOutputCollector out;
        private String stream;
        private boolean tracked;
        private long stride;
        private long count;
        private long emitted;
        private long acked;
        private long rate;
        private long started;
        /** Up to the last emit, so that a last batch which lingers does not count against Storm. */
        private long took;
        private long nudged;
        private transient ByteBuffer latencies;

        Numbers(String folder) {
            this.folder = folder;
        }

        @Override
        public void open(Map<String, Object> conf, TopologyContext context, SpoutOutputCollector collector) {
            out = collector;
        }

        @Override
        public void nextTuple() {
            if (emitted == count) {
                nudge();
                begin();
            } else if (rate == 0 || due(emitted) <= System.nanoTime()) {
                long number = rate == 0 ? emitted / 1_000 * 1_000 * stride + emitted % 1_000 : emitted * 1_000_003 % 20_000_000;
                out.emit(stream, new Values((int) number + 1), tracked ? emitted : null);
                if (++emitted == count) {
                    took = System.nanoTime() - started;
                    if (!tracked) {
                        end();
                    }
                }
            }
        }

        /**
         * Storm marks a queue for flushing when a tuple joins its batch, but not if the tuple had first met back-pressure
         * (ExecutorTransfer.tryTransferLocal). So the end of a stream, or of its acks, can wait until more follows. This
         * sends a tracked 0 along every path, which the bolts do not count.
         */
        private void nudge() {
            if (stream != null && System.nanoTime() - nudged > 1_000_000) {
                out.emit(stream, new Values(0), NUDGE);
                nudged = System.nanoTime();
            }
        }

        private long due(long nth) {
            return started + nth * 1_000_000_000 / rate;
        }

        private void begin() {
            Path file = Path.of(folder, "round");
            if (!file.toFile().exists()) {
                return;
            }
            try {
                long[] round = Arrays.stream(Files.readString(file).split(" ")).mapToLong(Long::parseLong).toArray();
                Files.delete(file);
                count = round[0];
                stride = round[1];
                stream = round[2] == 1 ? "primes" : "bare";
                tracked = round[3] == 1;
                rate = round[4];
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            latencies = ByteBuffer.allocate(rate == 0 ? 0 : (int) count * Long.BYTES);
            emitted = 0;
            acked = 0;
            started = System.nanoTime();
        }

        private void end() {
            try {
                Files.write(Path.of(folder, "latencies"), latencies.array());
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            publish(Path.of(folder, "done"), Long.toString(took));
        }

        @Override
        public void ack(Object id) {
            long nth = (Long) id;
            if (nth == NUDGE) {
                return;
            }
            if (rate > 0) {
                latencies.putLong(System.nanoTime() - due(nth));
            }
            if (++acked == count) {
                end();
            }
        }

        @Override
        public void declareOutputFields(OutputFieldsDeclarer declarer) {
            declarer.declareStream("primes", new Fields("number"));
            declarer.declareStream("bare", new Fields("number"));
        }
    }

    static final class Tester extends BaseRichBolt {
        private static final long serialVersionUID = 1;
        private final String folder;
        private final boolean tests;
        private final AtomicLong seen = new AtomicLong();
        private long primes;
        private long published = -1;
        private transient OutputCollector out;

        Tester(String folder, boolean tests) {
            this.folder = folder;
            this.tests = tests;
        }

        @Override
        public void prepare(Map<String, Object> conf, TopologyContext context, OutputCollector collector) {
            out = collector;
            Path file = Path.of(folder, "counts-" + context.getThisTaskId());
            Executors.newSingleThreadScheduledExecutor().scheduleAtFixedRate(() -> {
                if (published != seen.get()) {
                    published = seen.get();
                    publish(file, published + " " + primes);
                }
            }, 0, 50, TimeUnit.MILLISECONDS);
        }

        @Override
        public void execute(Tuple tuple) {
            int number = tuple.getInteger(0);
            if (tests && isPrime(number)) {
                primes++;
            }
            seen.lazySet(seen.getPlain() + Integer.signum(number));
            out.ack(tuple);
        }

        private static boolean isPrime(int n) {
            if (n < 4 || n % 2 == 0) {
                return n == 2 || n == 3;
            }
            int divisor = 3;
            while (divisor * divisor <= n && n % divisor != 0) {
                divisor += 2;
            }
            return divisor * divisor > n;
        }

        @Override
        public void declareOutputFields(OutputFieldsDeclarer declarer) {}
    }
}
