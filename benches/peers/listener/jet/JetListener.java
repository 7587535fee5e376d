import com.hazelcast.config.JoinConfig;
import com.hazelcast.jet.Jet;
import com.hazelcast.jet.config.JetConfig;
import com.hazelcast.jet.contrib.http.HttpListenerSources;
import com.hazelcast.jet.pipeline.Pipeline;
import com.hazelcast.jet.pipeline.SinkBuilder;
import java.io.IOException;
import java.io.PrintStream;
import java.net.ServerSocket;
import java.net.Socket;
import java.util.concurrent.atomic.AtomicLong;

/** Jet's HTTP connector as a contender: prints its port, then the count for each line of input. */
public class JetListener {
    static final AtomicLong YOUNG = new AtomicLong();

    public static class Employee {
        public String name;
        public int age;
    }

    public static void main(String[] args) throws Exception {
        PrintStream driver = System.out;
        System.setOut(System.err);
        int port;
        try (ServerSocket free = new ServerSocket(0)) {
            port = free.getLocalPort();
        }
        JetConfig config = new JetConfig();
        config.getHazelcastConfig()
                .setProperty("hazelcast.phone.home.enabled", "false")
                .setProperty("hazelcast.logging.type", "none")
                .setProperty("hazelcast.local.localAddress", "127.0.0.1");
        JoinConfig join = config.getHazelcastConfig().getNetworkConfig().getJoin();
        join.getMulticastConfig().setEnabled(false);

        Pipeline pipeline = Pipeline.create();
        pipeline.readFrom(HttpListenerSources.builder().hostFn(() -> "127.0.0.1").port(port).type(Employee.class).build())
                .withoutTimestamps()
                .filter(employee -> employee.age < 25 && !employee.name.isEmpty())
                .writeTo(SinkBuilder.sinkBuilder("count", context -> 0)
                        .<Employee>receiveFn((unused, employee) -> YOUNG.incrementAndGet())
                        .build());
        Jet.newJetInstance(config).newJob(pipeline);

        while (!listens(port)) {
            Thread.sleep(50);
        }
        driver.println(port);
        while (System.in.read() >= 0) {
            driver.println(YOUNG.get());
        }
        Runtime.getRuntime().halt(0);
    }

    static boolean listens(int port) {
        try (Socket socket = new Socket("127.0.0.1", port)) {
            return true;
        } catch (IOException refused) {
            return false;
        }
    }
}
