package cn.lili.trigger;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.util.Arrays;
import java.util.Base64;
import java.util.Map;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.servlet.FilterChain;
import javax.servlet.ServletException;
import javax.servlet.http.HttpServletRequest;
import javax.servlet.http.HttpServletResponse;
import org.springframework.beans.factory.BeanFactory;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.core.Ordered;
import org.springframework.core.annotation.Order;
import org.springframework.stereotype.Component;
import org.springframework.util.StreamUtils;
import org.springframework.web.filter.OncePerRequestFilter;

/**
 * Runs the task in a signed call from ondue.
 *
 * <p>This is the first filter, and not a controller, so that nothing else in the shop handles the call. XssFilter would
 * rewrite the signed body, Spring Security would refuse the POST, and the exception handler would answer 400.
 */
@Component
@Order(Ordered.HIGHEST_PRECEDENCE)
public class TimeTriggerFilter extends OncePerRequestFilter {
    private static final String PATH = "/internal/time-trigger";
    /** An older call is refused, so that a recorded one cannot be played again later. */
    private static final long MAX_AGE_SECONDS = 300;
    private static final ObjectMapper JSON = new ObjectMapper();

    private final BeanFactory beans;
    private final SecretKeySpec key;

    public TimeTriggerFilter(BeanFactory beans, @Value("${TRIGGER_SIGNING_KEY}") String key) {
        this.beans = beans;
        this.key = new SecretKeySpec(Base64.getDecoder().decode(key.trim().replaceFirst("^whsec_", "")), "HmacSHA256");
    }

    @Override
    protected void doFilterInternal(HttpServletRequest request, HttpServletResponse response, FilterChain chain)
            throws IOException, ServletException {
        if (!request.getRequestURI().equals(request.getContextPath() + PATH)) {
            chain.doFilter(request, response);
            return;
        }
        byte[] body = StreamUtils.copyToByteArray(request.getInputStream());
        try {
            if (!isSigned(request, body)) {
                answer(response, 401, "the signature is wrong or too old: compare the keys and the clocks");
                return;
            }
            Map<?, ?> message = JSON.readValue(body, Map.class);
            String executor = (String) message.get("triggerExecutor");
            beans.getBean(executor, TimeTriggerExecutor.class).execute(message.get("param"));
            response.setStatus(204);
        } catch (Exception error) {
            logger.error("A delayed task failed", error);
            answer(response, 500, error.toString());
        }
    }

    /** Checks the headers of Standard Webhooks. While the key is being changed, a call has several signatures. */
    private boolean isSigned(HttpServletRequest request, byte[] body) throws GeneralSecurityException {
        String timestamp = request.getHeader("webhook-timestamp");
        String signatures = request.getHeader("webhook-signature");
        if (signatures == null || timestamp == null || !timestamp.matches("[0-9]{1,12}")
                || Math.abs(System.currentTimeMillis() / 1000 - Long.parseLong(timestamp)) > MAX_AGE_SECONDS) {
            return false;
        }
        Mac mac = Mac.getInstance(key.getAlgorithm());
        mac.init(key);
        mac.update(utf8(request.getHeader("webhook-id") + "." + timestamp + "."));
        byte[] expected = utf8("v1," + Base64.getEncoder().encodeToString(mac.doFinal(body)));
        return Arrays.stream(signatures.split(" ")).anyMatch(given -> MessageDigest.isEqual(expected, utf8(given)));
    }

    /** The text becomes the task's error in ondue. */
    private static void answer(HttpServletResponse response, int status, String text) throws IOException {
        response.setStatus(status);
        response.setContentType("text/plain;charset=UTF-8");
        response.getOutputStream().write(utf8(text));
    }

    private static byte[] utf8(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }
}
