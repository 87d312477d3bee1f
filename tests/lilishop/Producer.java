import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectOutputStream;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.LinkedHashMap;
import java.util.Map;

/** Usage: Producer PORT string|jackson|jdk. Adds, edits and deletes tasks on the queue PROMOTION. */
public final class Producer {
    private static final String EXECUTOR = "promotionTimeTriggerExecutor";
    private static final ObjectMapper JSON = new ObjectMapper();

    private final Socket redis;
    private final String serializer;

    private Producer(Socket redis, String serializer) {
        this.redis = redis;
        this.serializer = serializer;
    }

    public static void main(String[] arguments) throws IOException {
        try (Socket redis = new Socket("127.0.0.1", Integer.parseInt(arguments[0]))) {
            Producer producer = new Producer(redis, arguments[1]);
            long time = System.currentTimeMillis();
            producer.add("kept \uD83C\uDF89", time, "kept");
            producer.add("long", time, "long" + "\u957F".repeat(30_000));
            producer.add("deleted", time, "deleted");
            producer.delete("deleted", time);
            producer.add("moved", time, "before the move");
            producer.delete("moved", time);
            producer.add("moved", time + 1000, "after the move");
            producer.add("twin", time, "twin 1");
            producer.delete("twin", time);
            producer.add("twin", time, "twin 2");
        }
    }

    private void add(String uniqueKey, long time, String note) throws IOException {
        Map<String, Object> param = new LinkedHashMap<>();
        param.put("id", 1893456789012345679L);
        param.put("note", note + " \uD83C\uDF89");
        Map<String, Object> message = Map.of(
                "triggerExecutor", EXECUTOR, "triggerTime", time, "param", param, "uniqueKey", uniqueKey, "topic", "shop");
        send(utf8("SET"), marker(uniqueKey, time), value("1"));
        send(utf8("ZADD"), key("PROMOTION"), utf8(Long.toString(time / 1000)), value(JSON.writeValueAsString(message)));
    }

    private void delete(String uniqueKey, long time) throws IOException {
        send(utf8("DEL"), marker(uniqueKey, time));
    }

    private byte[] marker(String uniqueKey, long time) throws IOException {
        return key("{rocketmq_trigger}_" + (EXECUTOR + time + uniqueKey).hashCode());
    }

    private byte[] key(String name) throws IOException {
        return serializer.equals("jdk") ? value(name) : utf8(name);
    }

    private byte[] value(String text) throws IOException {
        if (!serializer.equals("jdk")) {
            return serializer.equals("jackson") ? JSON.writeValueAsBytes(text) : utf8(text);
        }
        ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        try (ObjectOutputStream stream = new ObjectOutputStream(bytes)) {
            stream.writeObject(text);
        }
        return bytes.toByteArray();
    }

    private static byte[] utf8(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }

    /** Each of these commands has a reply of one line. */
    private void send(byte[]... parts) throws IOException {
        ByteArrayOutputStream command = new ByteArrayOutputStream();
        command.write(utf8("*" + parts.length + "\r\n"));
        for (byte[] part : parts) {
            command.write(utf8("$" + part.length + "\r\n"));
            command.write(part);
            command.write(utf8("\r\n"));
        }
        command.writeTo(redis.getOutputStream());
        int kind = redis.getInputStream().read();
        int next = kind;
        while (next != '\n' && next != -1) {
            next = redis.getInputStream().read();
        }
        if (kind != '+' && kind != ':') {
            throw new IOException("Redis refused a command");
        }
    }
}
