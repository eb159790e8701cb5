import java.io.File;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.message.BinaryMessageDecoder;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Prints each delta of a feed once. Arguments: bootstrap servers, feed name, delta.avsc. */
public class ReadDeltas {
  public static void main(String[] args) throws Exception {
    String topic = args[1] + ".deltas";
    Schema schema = new Schema.Parser().parse(new File(args[2]));
    var decoder = new BinaryMessageDecoder<GenericRecord>(GenericData.get(), schema);
    Map<String, Object> settings = Map.of(
        "bootstrap.servers", args[0],
        "isolation.level", "read_committed",
        "allow.auto.create.topics", false);
    var bytes = new ByteArrayDeserializer();
    try (var consumer = new KafkaConsumer<>(settings, bytes, bytes)) {
      List<TopicPartition> partitions = consumer.partitionsFor(topic).stream()
          .map(info -> new TopicPartition(topic, info.partition()))
          .toList();
      if (partitions.isEmpty()) throw new IllegalArgumentException("there is no topic " + topic);
      consumer.assign(partitions);
      consumer.seekToBeginning(partitions);
      Map<TopicPartition, Long> ends = consumer.endOffsets(partitions);
      Map<Long, Long> handled = new HashMap<>();
      Map<List<Long>, GenericRecord> early = new HashMap<>();
      while (partitions.stream().anyMatch(each -> consumer.position(each) < ends.get(each))) {
        for (var message : consumer.poll(Duration.ofSeconds(1))) {
          GenericRecord delta = decoder.decode(message.value());
          long partition = message.partition();
          long seq = (Long) delta.get("seq");
          long last = handled.getOrDefault(partition, 0L);
          if (seq <= last) continue; // a copy
          early.put(List.of(partition, seq), delta);
          while ((delta = early.remove(List.of(partition, last + 1))) != null) {
            System.out.println(delta);
            handled.put(partition, ++last);
          }
          if (early.size() > 50_000) throw new IllegalStateException("a gap after " + handled);
        }
      }
      if (!early.isEmpty()) throw new IllegalStateException("a gap after " + handled);
    }
  }
}
