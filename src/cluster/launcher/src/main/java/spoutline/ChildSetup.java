package spoutline;

import java.io.File;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.storm.Config;
import org.apache.storm.metric.api.rpc.AssignableShellMetric;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.utils.ObjectReader;

/** Setup that {@link RustSpout} and {@link RustBolt} share before they start their child process. */
final class ChildSetup {
    private ChildSetup() {}

    /** Registers the empty map in Storm's metric data points with Kryo. Otherwise a worker that sends one crashes. */
    static Map<String, Object> getConfiguration() {
        return Map.of(Config.TOPOLOGY_KRYO_REGISTER, List.of(Collections.emptyMap().getClass().getName()));
    }

    /** Makes {@code program} runnable, registers its metric, and returns the configuration to start it with. */
    @SuppressWarnings("deprecation") // Shell components can use only the older metrics API.
    static Map<String, Object> prepare(String program, Map<String, Object> conf, TopologyContext context) {
        // Unpacking the jar drops the execute bit.
        File file = new File(context.getCodeDir(), program);
        if (program.startsWith("./") && !file.canExecute() && !file.setExecutable(true)) {
            throw new IllegalStateException("Cannot make " + file + " executable; is it in the jar's resources/?");
        }
        int period = ObjectReader.getInt(conf.get(Config.TOPOLOGY_BUILTIN_METRICS_BUCKET_SIZE_SECS), 60);
        context.registerMetric("spoutline", new AssignableShellMetric(null), period);

        Map<String, Object> childConf = new HashMap<>(conf);
        childConf.put(Config.TOPOLOGY_MULTILANG_SERIALIZER, MultilangSerializer.class.getName());
        childConf.put("spoutline.metric", "spoutline");
        return childConf;
    }
}
