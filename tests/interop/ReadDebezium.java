import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.functions.util.ListCollector;
import org.apache.flink.formats.common.TimestampFormat;
import org.apache.flink.formats.json.debezium.DebeziumJsonDeserializationSchema;
import org.apache.flink.table.api.DataTypes;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.kafka.connect.json.JsonConverter;

/** Each argument is a file of messages, one a line: the key, a tab, and the value if any. */
public class ReadDebezium {
  public static void main(String[] args) throws Exception {
    read(args[0], false);
    read(args[1], true);
  }

  static void read(String file, boolean wrapped) throws Exception {
    var type = DataTypes.ROW(
        DataTypes.FIELD("id", DataTypes.BIGINT()), DataTypes.FIELD("rate", DataTypes.DOUBLE()));
    var flink = new DebeziumJsonDeserializationSchema(
        type, List.of(), InternalTypeInfo.of(type.getLogicalType()), wrapped, false,
        TimestampFormat.ISO_8601);
    flink.open(null);
    var connect = new JsonConverter();
    connect.configure(Map.of("schemas.enable", wrapped), false);
    for (String line : Files.readAllLines(Path.of(file))) {
      String[] parts = line.split("\t");
      byte[] value = parts.length > 1 ? parts[1].getBytes(StandardCharsets.UTF_8) : null;
      List<RowData> rows = new ArrayList<>();
      flink.deserialize(value, new ListCollector<>(rows));
      rows.forEach(row -> System.out.println("flink " + wrapped + " " + row));
      Object key = connect.toConnectData("t", parts[0].getBytes(StandardCharsets.UTF_8)).value();
      System.out.println(
          "connect " + wrapped + " " + key + " " + connect.toConnectData("t", value).value());
    }
  }
}
