import java.io.Serializable;
import java.time.Duration;
import java.util.Arrays;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.KeyedStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.streaming.api.functions.ProcessFunction;
import org.apache.flink.streaming.api.functions.sink.v2.DiscardingSink;
import org.apache.flink.streaming.api.windowing.assigners.TumblingEventTimeWindows;
import org.apache.flink.util.Collector;

/** The jobs on a local Flink with a parallelism of two, heap state and object reuse. */
final class FlinkJobs {
    private FlinkJobs() {}

    public static void main(String[] arguments) throws Exception {
        Work.serve(FlinkJobs::run);
    }

    private static void run(Work work) throws Exception {
        var flink = StreamExecutionEnvironment.createLocalEnvironment(work.job().equals("hop") ? 1 : 2, new Configuration());
        flink.getConfig().enableObjectReuse();
        // Each of two sources gets half of the range.
        DataStream<Long> range = flink.fromSequence(0, work.events() - 1);
        long half = work.events() / 2;
        switch (work.job()) {
            case "hop" -> check(range.map(n -> Work.number(n, 0, 1L << 62), Types.LONG).rebalance(), (n, at) -> n);
            case "primes" -> check(
                    range.filter(n -> Work.isPrime(1 + Work.number(n < half ? n : n - half, n < half ? 0 : 1, 1_000))),
                    (prime, at) -> 1);
            case "sums" -> sums(range.map(n -> Work.number(n < half ? n : n - half, n < half ? 0 : 1, 1), Types.LONG), work);
            default -> throw new IllegalArgumentException(work.job());
        }
        flink.execute();
    }

    private static void sums(DataStream<Long> numbers, Work work) {
        KeyedStream<Tuple2<Long, Long>, Long> events = numbers.assignTimestampsAndWatermarks(
                        WatermarkStrategy.<Long>forMonotonousTimestamps().withTimestampAssigner((n, before) -> Work.time(n)))
                .map(n -> Tuple2.of(work.key(n), Work.value(n)), Types.<Tuple2<Long, Long>>TUPLE(Types.LONG, Types.LONG))
                .keyBy(event -> event.f0, Types.LONG);
        DataStream<Tuple2<Long, Long>> sums = work.length() > Work.SLIDE
                ? events.process(new SlidingSum(work.length()))
                : events.window(TumblingEventTimeWindows.of(Duration.ofMillis(Work.SLIDE)))
                        .reduce((a, b) -> Tuple2.of(a.f0, a.f1 + b.f1));
        check(sums, (sum, at) -> (sum.f0 + at + 1) * sum.f1);
    }

    /** Flink's own sliding window adds an event to every window that it is in. This keeps a sum for each pane. */
    private static final class SlidingSum extends KeyedProcessFunction<Long, Tuple2<Long, Long>, Tuple2<Long, Long>> {
        private static final long serialVersionUID = 1;

        private final long length;
        /** How many of its places are used, and then the end and the sum of each pane. */
        private transient ValueState<long[]> state;

        SlidingSum(long length) {
            this.length = length;
        }

        @Override
        public void open(OpenContext context) {
            state = getRuntimeContext().getState(new ValueStateDescriptor<>("panes", long[].class));
        }

        @Override
        public void processElement(Tuple2<Long, Long> event, Context context, Collector<Tuple2<Long, Long>> out)
                throws Exception {
            long end = (context.timestamp() / Work.SLIDE + 1) * Work.SLIDE;
            long[] panes = state.value();
            int used = panes == null ? 1 : (int) panes[0];
            boolean isEarliest = true;
            for (int at = used - 2; at > 0; at -= 2) {
                if (panes[at] == end) {
                    panes[at + 1] += event.f1;
                    return;
                }
                isEarliest &= panes[at] > end;
            }
            if (panes == null || used == panes.length) {
                panes = panes == null ? new long[25] : Arrays.copyOf(panes, 2 * used - 1);
                state.update(panes);
            }
            panes[0] = used + 2;
            panes[used] = end;
            panes[used + 1] = event.f1;
            if (isEarliest) {
                context.timerService().registerEventTimeTimer(end - 1);
            }
        }

        @Override
        public void onTimer(long time, OnTimerContext context, Collector<Tuple2<Long, Long>> out) throws Exception {
            long[] panes = state.value();
            if (panes == null) {
                return;
            }
            long end = time + 1;
            long sum = 0;
            long earliest = Long.MAX_VALUE;
            boolean hasEvents = false;
            int kept = 1;
            for (int at = 1; at < panes[0]; at += 2) {
                if (panes[at] <= end) {
                    sum += panes[at + 1];
                    hasEvents = true;
                }
                if (panes[at] > end + Work.SLIDE - length) {
                    earliest = Math.min(earliest, panes[at]);
                    panes[kept++] = panes[at];
                    panes[kept++] = panes[at + 1];
                }
            }
            panes[0] = kept;
            if (hasEvents) {
                out.collect(Tuple2.of(context.getCurrentKey(), sum));
            }
            if (kept == 1) {
                state.clear();
            } else {
                context.timerService().registerEventTimeTimer(Math.max(end + Work.SLIDE, earliest) - 1);
            }
        }
    }

    /** A result and its timestamp, as one number. */
    private interface Figure<T> extends Serializable {
        long of(T result, Long at);
    }

    private static <T> void check(DataStream<T> results, Figure<T> figure) {
        results.process(new Check<>(figure), Types.LONG).sinkTo(new DiscardingSink<>());
    }

    private static final class Check<T> extends ProcessFunction<T, Long> {
        private static final long serialVersionUID = 1;

        private final Figure<T> figure;
        private transient Work.Check check;

        Check(Figure<T> figure) {
            this.figure = figure;
        }

        @Override
        public void open(OpenContext context) {
            check = new Work.Check();
        }

        @Override
        public void processElement(T result, Context context, Collector<Long> out) {
            check.add(figure.of(result, context.timestamp()));
        }
    }
}
