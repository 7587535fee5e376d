import org.apache.storm.utils.NimbusClient;
import org.apache.storm.utils.Utils;

/** Equivalent to {@code storm activate NAME} and {@code storm deactivate NAME}, with the same arguments. */
public final class Switch {
    private Switch() {}

    public static void main(String[] args) throws Exception {
        try (NimbusClient nimbus = NimbusClient.Builder.withConf(Utils.readStormConfig()).build()) {
            if (args[0].equals("activate")) {
                nimbus.getClient().activate(args[1]);
            } else {
                nimbus.getClient().deactivate(args[1]);
            }
        }
    }
}
