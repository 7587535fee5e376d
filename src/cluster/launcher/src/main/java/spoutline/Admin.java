package spoutline;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.PrintStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.storm.generated.ExecutorSummary;
import org.apache.storm.generated.KillOptions;
import org.apache.storm.generated.Nimbus;
import org.apache.storm.generated.NotAliveException;
import org.apache.storm.generated.TopologyInfo;
import org.apache.storm.shade.net.minidev.json.JSONValue;
import org.apache.storm.utils.NimbusClient;
import org.apache.storm.utils.Utils;

/** Locates or kills a running topology through Nimbus: {@code where NAME}, or {@code kill NAME SECONDS}. */
public final class Admin {
    private Admin() {}

    /** An operation that uses a Nimbus client. */
    interface NimbusOperation {
        void run(Nimbus.Iface nimbus) throws Exception;
    }

    /**
     * For {@code where}, prints one line of JSON after {@code answer: }.
     *
     * @param args the command and its arguments
     */
    public static void main(String[] args) {
        withNimbus(nimbus -> {
            try {
                if (args[0].equals("kill")) {
                    KillOptions options = new KillOptions();
                    options.set_wait_secs(Integer.parseInt(args[2]));
                    nimbus.killTopologyWithOpts(args[1], options);
                } else {
                    new PrintStream(System.out, true, UTF_8).println("answer: " + describeTasks(nimbus, args[1]));
                }
            } catch (NotAliveException notRunning) {
                throw new IllegalStateException("no topology named `" + args[1] + "` is running");
            }
        });
    }

    /** Runs {@code operation}. On an exception, prints its message after {@code error: } and exits with status 1. */
    static void withNimbus(NimbusOperation operation) {
        try (NimbusClient client = NimbusClient.Builder.withConf(Utils.readStormConfig()).build()) {
            operation.run(client.getClient());
        } catch (Exception error) {
            String message = error.getMessage() == null ? error.toString() : error.getMessage();
            new PrintStream(System.err, true, UTF_8).println("error: " + message.replace('\n', ' '));
            System.exit(1);
        }
    }

    private static String describeTasks(Nimbus.Iface nimbus, String name) throws Exception {
        TopologyInfo info = nimbus.getTopologyInfoByName(name);
        Object layout = ((Map<?, ?>) JSONValue.parse(nimbus.getTopologyConf(info.get_id()))).get(Launcher.LAYOUT_KEY);
        if (layout == null) {
            throw new IllegalStateException("the topology `" + name + "` was not submitted by spoutline");
        }
        List<Object> tasks = new ArrayList<>();
        for (ExecutorSummary executor : info.get_executors()) {
            int task = executor.get_executor_info().get_task_start();
            tasks.add(List.of(task, executor.get_component_id(), executor.get_host()));
        }
        return JSONValue.toJSONString(Map.of("layout", layout, "tasks", tasks));
    }
}
