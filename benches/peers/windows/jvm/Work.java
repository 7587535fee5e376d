import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.Serializable;
import java.nio.charset.StandardCharsets;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicLong;

/** One run of a job, with the same events as in {@code src/}. Event {@code n} is made from its number. */
record Work(String job, long events, long keys, long length) implements Serializable {
    static final long SLIDE = 1_000;

    private static final AtomicLong STARTED = new AtomicLong();
    private static final Queue<Check> CHECKS = new ConcurrentLinkedQueue<>();

    /** An engine that does the work, and returns when it is done. */
    interface Engine {
        void run(Work work) throws Exception;
    }

    /** One task's sum of a figure for each result. */
    static final class Check {
        private long sum;
        private long results;
        private long lastResult = Long.MIN_VALUE;

        Check() {
            CHECKS.add(this);
        }

        void add(long figure) {
            sum += figure;
            // The clock is read for few results, which errs in the peer's favour.
            if (++results < 256 || results % 256 == 0) {
                lastResult = System.nanoTime();
            }
        }
    }

    static long mix(long n) {
        long mixed = n * 0x9E3779B97F4A7C15L;
        return (mixed ^ (mixed >>> 32)) * 0x9E3779B97F4A7C15L;
    }

    static long below(long bound, long bits) {
        return ((bits >>> 32) * bound) >>> 32;
    }

    /** The number of a source's {@code n}th event, if two sources take it in turns to make {@code block} events. */
    static long number(long n, long source, long block) {
        if (n == 0) {
            STARTED.compareAndSet(0, System.nanoTime());
        }
        return n + (n / block + source) * block;
    }

    long key(long n) {
        return below(keys, mix(n));
    }

    static long value(long n) {
        return n & 0xFF;
    }

    static long time(long n) {
        return n / 1_000;
    }

    /** In 32 bits, which is enough here and divides faster. */
    static boolean isPrime(long number) {
        int n = (int) number;
        if (n < 4 || n % 2 == 0) {
            return n == 2 || n == 3;
        }
        for (int divisor = 3; divisor * divisor <= n; divisor += 2) {
            if (n % divisor == 0) {
                return false;
            }
        }
        return true;
    }

    /** Answers each line "job events keys length" with "nanoseconds check", timed from first event to last result. */
    static void serve(Engine engine) throws Exception {
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try {
            for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                String[] words = line.split(" ");
                STARTED.set(0);
                CHECKS.clear();
                engine.run(new Work(words[0], Long.parseLong(words[1]), Long.parseLong(words[2]), Long.parseLong(words[3])));
                System.gc();
                long took = CHECKS.stream().mapToLong(check -> check.lastResult).max().orElseThrow() - STARTED.get();
                System.out.println(took + " " + Long.toUnsignedString(CHECKS.stream().mapToLong(check -> check.sum).sum()));
            }
        } catch (Exception | Error failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        System.exit(0);
    }
}
