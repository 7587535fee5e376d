import static com.hazelcast.jet.aggregate.AggregateOperations.counting;
import static com.hazelcast.jet.aggregate.AggregateOperations.maxBy;
import static com.hazelcast.jet.aggregate.AggregateOperations.pickAny;
import static com.hazelcast.jet.aggregate.AggregateOperations.summingLong;
import static com.hazelcast.jet.pipeline.WindowDefinition.sliding;
import static com.hazelcast.jet.pipeline.WindowDefinition.tumbling;

import com.hazelcast.config.Config;
import com.hazelcast.core.Hazelcast;
import com.hazelcast.function.ComparatorEx;
import com.hazelcast.function.ToLongFunctionEx;
import com.hazelcast.jet.JetService;
import com.hazelcast.jet.aggregate.AggregateOperation1;
import com.hazelcast.jet.datamodel.KeyedWindowResult;
import com.hazelcast.jet.pipeline.BatchSource;
import com.hazelcast.jet.pipeline.BatchStage;
import com.hazelcast.jet.pipeline.Pipeline;
import com.hazelcast.jet.pipeline.Sink;
import com.hazelcast.jet.pipeline.SinkBuilder;
import com.hazelcast.jet.pipeline.SourceBuilder;

/** The jobs on one embedded Jet member with two cooperative threads. */
final class JetJobs {
    private record Event(long key, long value, long at) {}

    private JetJobs() {}

    public static void main(String[] arguments) throws Exception {
        Config config = new Config().setProperty("hazelcast.logging.type", "none");
        config.setProperty("hazelcast.phone.home.enabled", "false");
        config.setProperty("hazelcast.shutdownhook.enabled", "false");
        config.getNetworkConfig().getJoin().getAutoDetectionConfig().setEnabled(false);
        config.getMetricsConfig().setEnabled(false);
        config.getJetConfig().setEnabled(true).setCooperativeThreadCount(2);
        config.getJetConfig().getDefaultEdgeConfig().setQueueSize(16_384);
        JetService jet = Hazelcast.newHazelcastInstance(config).getJet();
        Work.serve(work -> {
            Pipeline pipeline = Pipeline.create();
            switch (work.job()) {
                case "hop" -> pipeline.readFrom(source(1, work.events(), (n, source) -> Work.number(n, 0, 1L << 62)))
                        .writeTo(check(1, n -> n));
                case "primes" -> pipeline.readFrom(source(2, work.events(), (n, source) -> Work.number(n, source, 1_000)))
                        .filter(n -> Work.isPrime(n + 1))
                        .writeTo(check(2, prime -> 1));
                case "sums" -> sums(pipeline, work);
                default -> nexmark(pipeline, work);
            }
            jet.newJob(pipeline).join();
        });
    }

    /** Makes an event from how many its source has made, and the source's number. */
    private interface Maker<T> extends java.io.Serializable {
        T make(long n, long source);
    }

    private static <T> BatchSource<T> source(int tasks, long events, Maker<T> maker) {
        return SourceBuilder.batch("events", task -> new long[] {0, task.globalProcessorIndex()})
                .<T>fillBufferFn((next, buffer) -> {
                    long end = Math.min(next[0] + 1_024, events / tasks);
                    for (; next[0] < end; next[0]++) {
                        buffer.add(maker.make(next[0], next[1]));
                    }
                    if (end == events / tasks) {
                        buffer.close();
                    }
                })
                .distributed(tasks)
                .build();
    }

    private static <T> Sink<T> check(int tasks, ToLongFunctionEx<T> figure) {
        return SinkBuilder.sinkBuilder("check", task -> new Work.Check())
                .<T>receiveFn((check, result) -> check.add(figure.applyAsLong(result)))
                .preferredLocalParallelism(tasks)
                .build();
    }

    private static void sums(Pipeline pipeline, Work work) {
        pipeline.readFrom(source(2, work.events(), (made, source) -> {
                    long n = Work.number(made, source, 1);
                    return new Event(work.key(n), Work.value(n), Work.time(n));
                }))
                .addTimestamps(Event::at, 0)
                .groupingKey(Event::key)
                .window(sliding(work.length(), Work.SLIDE))
                .aggregate(summingLong(Event::value))
                .writeTo(check(2, sum -> (sum.key() + sum.end()) * sum.result()));
    }

    private static void nexmark(Pipeline pipeline, Work work) {
        BatchStage<Nexmark.Event> events =
                pipeline.readFrom(source(2, work.events(), (n, source) -> Nexmark.event(Work.number(n, source, 50))));
        switch (work.job()) {
            case "q1" -> events.map(event -> event instanceof Nexmark.Bid bid
                            ? new Nexmark.Bid(bid.auction(), bid.bidder(), bid.price() * 908 / 1_000, bid.at())
                            : null)
                    .writeTo(check(2, bid -> Nexmark.figure(bid.auction(), bid.bidder(), bid.price())));
            case "q2" -> events.map(event -> event instanceof Nexmark.Bid bid && bid.auction() % 123 == 0 ? bid : null)
                    .writeTo(check(2, bid -> Nexmark.figure(bid.auction(), bid.price(), 0)));
            case "q5" -> {
                ComparatorEx<KeyedWindowResult<Long, Long>> hotter = (a, b) ->
                        a.result().equals(b.result()) ? a.key().compareTo(b.key()) : a.result().compareTo(b.result());
                events.addTimestamps(Nexmark.Event::at, 0)
                        .map(event -> event instanceof Nexmark.Bid bid ? bid : null)
                        .groupingKey(Nexmark.Bid::auction)
                        .window(sliding(Nexmark.LENGTH, Nexmark.SLIDE))
                        .aggregate(counting())
                        .window(tumbling(Nexmark.SLIDE))
                        .aggregate(maxBy(hotter))
                        .writeTo(check(1, hot -> Nexmark.figure(hot.end(), hot.result().result(), hot.result().key())));
            }
            case "q8" -> {
                var stamped = events.addTimestamps(Nexmark.Event::at, 0).filter(event -> !(event instanceof Nexmark.Bid));
                var people = stamped.map(event -> event instanceof Nexmark.Person person ? person : null);
                var auctions = stamped.map(event -> event instanceof Nexmark.Auction auction ? auction : null);
                AggregateOperation1<Nexmark.Person, ?, Nexmark.Person> any = pickAny();
                people.groupingKey(Nexmark.Person::id)
                        .window(tumbling(Nexmark.LENGTH))
                        .aggregate2(any, auctions.groupingKey(Nexmark.Auction::seller), counting())
                        .filter(group -> group.result().f0() != null && group.result().f1() > 0)
                        .writeTo(check(2, group -> Nexmark.figure(group.end(), group.key(), group.result().f0().name().length())));
            }
            default -> throw new IllegalArgumentException(work.job());
        }
    }
}
