import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.lang.management.ManagementFactory;
import java.security.MessageDigest;
import java.util.Arrays;
import java.util.Locale;
import java.util.Properties;
import java.util.TreeMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.Stores;

/** A stateful dedup in Kafka Streams, on RocksDB with a changelog. BOOTSTRAP TOPIC ROWS FOLDER. */
public class Dedup implements Processor<byte[], byte[], byte[], byte[]> {
  static final ObjectMapper JSON =
      new ObjectMapper().enable(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS);
  static final CountDownLatch DONE = new CountDownLatch(1);
  static MessageDigest sha256;
  static long rows;

  ProcessorContext<byte[], byte[]> context;
  KeyValueStore<byte[], byte[]> store;
  long seen, added, changed;

  @Override
  public void init(ProcessorContext<byte[], byte[]> context) {
    this.context = context;
    this.store = context.getStateStore("fingerprints");
  }

  @Override
  public void process(Record<byte[], byte[]> record) {
    if (seen == 0) mark();
    byte[] fingerprint = fingerprint(record.value());
    byte[] last = store.get(record.key());
    if (!Arrays.equals(last, fingerprint)) {
      store.put(record.key(), fingerprint);
      context.forward(record);
      if (last == null) added++;
      else changed++;
    }
    if (++seen % rows == 0) mark();
    if (seen == 2 * rows) DONE.countDown();
  }

  static byte[] fingerprint(byte[] value) {
    try {
      TreeMap<?, ?> row = JSON.readValue(value, TreeMap.class);
      row.remove("fetched_at");
      return sha256.digest(JSON.writeValueAsBytes(row));
    } catch (java.io.IOException error) {
      throw new java.io.UncheckedIOException(error);
    }
  }

  void mark() {
    var system = (com.sun.management.OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
    System.out.printf(
        Locale.ROOT,
        "{\"wall\": %f, \"cpu\": %f, \"new\": %d, \"changed\": %d}%n",
        System.nanoTime() / 1e9, system.getProcessCpuTime() / 1e9, added, changed);
    added = changed = 0;
  }

  public static void main(String[] arguments) throws Exception {
    String topic = arguments[1];
    rows = Long.parseLong(arguments[2]);
    sha256 = MessageDigest.getInstance("SHA-256");
    var settings = new Properties();
    settings.put("bootstrap.servers", arguments[0]);
    settings.put("application.id", topic + ".java");
    settings.put("state.dir", arguments[3] + "/java");
    settings.put("default.key.serde", Serdes.ByteArraySerde.class);
    settings.put("default.value.serde", Serdes.ByteArraySerde.class);
    settings.put("producer.compression.type", "lz4");
    settings.put("producer.batch.size", 1 << 18);
    var store = Stores.keyValueStoreBuilder(
        Stores.persistentKeyValueStore("fingerprints"), Serdes.ByteArray(), Serdes.ByteArray());
    var topology = new Topology()
        .addSource("rows", topic)
        .addProcessor("dedup", Dedup::new, "rows")
        .addStateStore(store, "dedup")
        .addSink("changes", topic + ".out", "dedup");
    try (var streams = new KafkaStreams(topology, settings)) {
      streams.start();
      DONE.await(10, TimeUnit.MINUTES);
    }
  }
}
