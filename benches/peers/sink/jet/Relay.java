import com.hazelcast.jet.Jet;
import com.hazelcast.jet.Traversers;
import com.hazelcast.jet.config.JetConfig;
import com.hazelcast.jet.contrib.http.HttpListenerSinks;
import com.hazelcast.jet.contrib.http.HttpListenerSources;
import com.hazelcast.jet.pipeline.Pipeline;

/** The relay on Hazelcast Jet's HTTP connector. Run it only in a network namespace that has nothing but loopback. */
public final class Relay {
    public static void main(String[] args) {
        JetConfig config = new JetConfig();
        config.getHazelcastConfig().setProperty("hazelcast.phone.home.enabled", "false");
        config.getHazelcastConfig().getNetworkConfig().getJoin().getMulticastConfig().setEnabled(false);

        Pipeline pipeline = Pipeline.create();
        pipeline.readFrom(HttpListenerSources.builder().port(Integer.parseInt(args[0])).build())
                .withoutTimestamps()
                .flatMap(body -> Traversers.traverseArray(body.split("\n")))
                .writeTo(System.getenv("PROTOCOL").equals("Sse")
                        ? HttpListenerSinks.sse("/items", Integer.parseInt(args[1]))
                        : HttpListenerSinks.websocket("/items", Integer.parseInt(args[1])));
        Jet.newJetInstance(config).newJob(pipeline).join();
    }
}
