// Runs Debezium's embedded engine once for each properties file, and appends every record to one file of
// JSON lines, as each of Kafka Connect's converters would put it on a topic. record.py starts this.

import com.fasterxml.jackson.databind.ObjectMapper;
import io.apicurio.registry.utils.converter.avro.AvroData;
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.*;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.io.EncoderFactory;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;

public class Recorder {
    static final AvroData AVRO = new AvroData(100);
    static PrintStream out;

    public static void main(String[] args) throws Exception {
        out = new PrintStream(new FileOutputStream(args[0]), true, StandardCharsets.UTF_8);
        for (String path : Arrays.copyOfRange(args, 1, args.length)) {
            Properties settings = new Properties();
            settings.load(new FileReader(path));
            String mode = settings.getProperty("name");
            new Thread(DebeziumEngine.create(Connect.class).using(settings)
                .using((fine, message, error) -> { throw new IllegalStateException(message, error); })
                .notifying(event -> write(mode, event.value())).build()).start();
        }
    }

    static synchronized void write(String mode, SourceRecord record) {
        try {
            out.println(new ObjectMapper().writeValueAsString(Map.of(
                "mode", mode,
                "topic", record.topic(),
                "key", spellings(record.keySchema(), record.key()),
                "value", spellings(record.valueSchema(), record.value()))));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static Map<String, String> spellings(Schema schema, Object value) throws IOException {
        if (value == null) {
            return Map.of();
        }
        org.apache.avro.Schema avro = AVRO.fromConnectSchema(schema);
        Object datum = AVRO.fromConnectData(schema, value);
        if (avro.isUnion()) {
            avro = avro.getTypes().get(1);
        }
        var body = new ByteArrayOutputStream();
        new GenericDatumWriter<>(avro).write(datum, EncoderFactory.get().directBinaryEncoder(body, null));
        return Map.of(
            "json", json(schema, value, false),
            "json_with_schema", json(schema, value, true),
            "avro_schema", avro.toString(),
            "avro", Base64.getEncoder().encodeToString(body.toByteArray()));
    }

    static String json(Schema schema, Object value, boolean withSchema) {
        try (JsonConverter converter = new JsonConverter()) {
            converter.configure(Map.of("schemas.enable", withSchema), false);
            return new String(converter.fromConnectData("", schema, value), StandardCharsets.UTF_8);
        }
    }
}
