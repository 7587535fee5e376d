import com.google.api.core.ApiFuture;
import com.google.api.gax.batching.BatchingSettings;
import com.google.api.gax.batching.FlowControlSettings;
import com.google.api.gax.batching.FlowController;
import com.google.api.gax.core.NoCredentialsProvider;
import com.google.api.gax.grpc.GrpcTransportChannel;
import com.google.api.gax.rpc.FixedTransportChannelProvider;
import com.google.api.gax.rpc.TransportChannelProvider;
import com.google.cloud.pubsub.v1.MessageReceiver;
import com.google.cloud.pubsub.v1.Publisher;
import com.google.cloud.pubsub.v1.Subscriber;
import com.google.cloud.pubsub.v1.SubscriptionAdminClient;
import com.google.cloud.pubsub.v1.SubscriptionAdminSettings;
import com.google.protobuf.ByteString;
import com.google.pubsub.v1.PubsubMessage;
import com.google.pubsub.v1.ReceivedMessage;
import com.sun.management.OperatingSystemMXBean;
import io.grpc.ManagedChannelBuilder;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.Scanner;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import org.threeten.bp.Duration;

/**
 * Google's Java client, with no credentials, on the emulator in the first argument. Each line of
 * input, "ACTION RESOURCE COUNT SIZE", is answered with "MESSAGES SECONDS CPU_SECONDS".
 */
public final class Peer {
  private static final OperatingSystemMXBean SYSTEM =
      ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);

  /** The two clocks at the start of a measurement. */
  private record Clock(long wall, long cpu) {
    Clock() {
      this(System.nanoTime(), SYSTEM.getProcessCpuTime());
    }

    String report(long messages) {
      Clock now = new Clock();
      return messages + " " + (now.wall - wall) / 1e9 + " " + (now.cpu - cpu) / 1e9;
    }
  }

  private final TransportChannelProvider channel;

  private Peer(String host) {
    var plain = ManagedChannelBuilder.forTarget(host).usePlaintext().maxInboundMessageSize(64 << 20);
    channel = FixedTransportChannelProvider.create(GrpcTransportChannel.create(plain.build()));
  }

  public static void main(String[] arguments) throws Exception {
    Peer peer = new Peer(arguments[0]);
    for (Scanner input = new Scanner(System.in); input.hasNext(); ) {
      String action = input.next();
      String resource = input.next();
      int count = input.nextInt();
      int size = input.nextInt();
      System.out.println(
          switch (action) {
            case "publish" -> peer.publish(resource, count, size);
            case "stream" -> peer.stream(resource, count, size);
            default -> peer.pull(resource, count, size);
          });
    }
    System.exit(0);
  }

  private String publish(String topic, int count, int size) throws Exception {
    var flow =
        FlowControlSettings.newBuilder()
            .setMaxOutstandingElementCount(20_000L)
            .setMaxOutstandingRequestBytes(64L << 20)
            .setLimitExceededBehavior(FlowController.LimitExceededBehavior.Block);
    var batching =
        BatchingSettings.newBuilder()
            .setElementCountThreshold(1_000L)
            .setRequestByteThreshold(1_000_000L)
            .setDelayThreshold(Duration.ofMillis(100))
            .setFlowControlSettings(flow.build());
    Publisher publisher =
        Publisher.newBuilder(topic)
            .setChannelProvider(channel)
            .setCredentialsProvider(NoCredentialsProvider.create())
            .setBatchingSettings(batching.build())
            .build();
    byte[] data = new byte[size];
    List<ApiFuture<String>> ids = new ArrayList<>(count);
    Clock clock = new Clock();
    for (int i = 0; i < count; i++) {
      ids.add(publisher.publish(PubsubMessage.newBuilder().setData(ByteString.copyFrom(data)).build()));
    }
    publisher.publishAllOutstanding();
    for (var id : ids) {
      check(!id.get().isEmpty());
    }
    String report = clock.report(count);
    publisher.shutdown();
    return report;
  }

  /** Measured from the first message, so that opening the stream does not count. */
  private String stream(String subscription, int count, int size) throws Exception {
    CountDownLatch first = new CountDownLatch(1);
    CountDownLatch all = new CountDownLatch(count);
    AtomicLong bytes = new AtomicLong();
    MessageReceiver receiver =
        (message, reply) -> {
          bytes.addAndGet(message.getData().size());
          reply.ack();
          first.countDown();
          all.countDown();
        };
    Subscriber subscriber =
        Subscriber.newBuilder(subscription, receiver)
            .setChannelProvider(channel)
            .setCredentialsProvider(NoCredentialsProvider.create())
            .build();
    subscriber.startAsync();
    first.await();
    Clock clock = new Clock();
    all.await();
    String report = clock.report(count);
    subscriber.stopAsync().awaitTerminated();
    check(bytes.get() == (long) count * size);
    return report;
  }

  private String pull(String subscription, int count, int size) throws Exception {
    var settings =
        SubscriptionAdminSettings.newBuilder()
            .setTransportChannelProvider(channel)
            .setCredentialsProvider(NoCredentialsProvider.create());
    try (var client = SubscriptionAdminClient.create(settings.build())) {
      Clock clock = new Clock();
      for (int left = count; left > 0; ) {
        List<String> ackIds = new ArrayList<>();
        for (ReceivedMessage received : client.pull(subscription, 1_000).getReceivedMessagesList()) {
          check(received.getMessage().getData().size() == size);
          ackIds.add(received.getAckId());
        }
        client.acknowledge(subscription, ackIds);
        left -= ackIds.size();
      }
      return clock.report(count);
    }
  }

  private static void check(boolean holds) {
    if (!holds) {
      System.err.println("the Java client got a wrong result");
      System.exit(1);
    }
  }
}
