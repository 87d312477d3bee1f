package cn.lili.trigger;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.EnumSet;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import javax.servlet.DispatcherType;
import javax.servlet.Filter;
import javax.servlet.FilterChain;
import javax.servlet.ReadListener;
import javax.servlet.ServletException;
import javax.servlet.ServletInputStream;
import javax.servlet.http.HttpServletRequest;
import javax.servlet.http.HttpServletRequestWrapper;
import javax.servlet.http.HttpServletResponse;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.servlet.FilterHolder;
import org.eclipse.jetty.servlet.ServletContextHandler;
import org.eclipse.jetty.servlet.ServletHolder;
import org.springframework.core.annotation.AnnotationAwareOrderComparator;
import org.springframework.core.annotation.Order;
import org.springframework.http.ResponseEntity;
import org.springframework.web.bind.annotation.ExceptionHandler;
import org.springframework.web.bind.annotation.PostMapping;
import org.springframework.web.bind.annotation.RequestBody;
import org.springframework.web.bind.annotation.RestController;
import org.springframework.web.bind.annotation.RestControllerAdvice;
import org.springframework.web.context.support.AnnotationConfigWebApplicationContext;
import org.springframework.web.filter.OncePerRequestFilter;
import org.springframework.web.servlet.DispatcherServlet;
import org.springframework.web.servlet.mvc.method.annotation.ExceptionHandlerExceptionResolver;
import org.springframework.web.servlet.mvc.method.annotation.RequestMappingHandlerAdapter;
import org.springframework.web.servlet.mvc.method.annotation.RequestMappingHandlerMapping;

/** Usage: Shop PORT EXECUTOR... A stand-in for Lilishop's consumer service, with the guide's filter installed. */
public final class Shop {
    private static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] arguments) throws Exception {
        ServletContextHandler handler = new ServletContextHandler();
        AnnotationConfigWebApplicationContext spring = new AnnotationConfigWebApplicationContext();
        spring.setServletContext(handler.getServletContext());
        spring.register(Rewriter.class, Guard.class, Pages.class, Failures.class, TimeTriggerFilter.class);
        spring.register(RequestMappingHandlerMapping.class, RequestMappingHandlerAdapter.class);
        spring.register(ExceptionHandlerExceptionResolver.class);
        spring.refresh();
        for (String name : List.of(arguments).subList(1, arguments.length)) {
            spring.getBeanFactory().registerSingleton(name, new Executor(name));
        }

        // Spring Boot installs every bean that is a filter, sorted in this way.
        List<Filter> filters = new ArrayList<>(spring.getBeansOfType(Filter.class).values());
        AnnotationAwareOrderComparator.sort(filters);
        filters.forEach(filter -> handler.addFilter(new FilterHolder(filter), "/*", EnumSet.of(DispatcherType.REQUEST)));
        handler.addServlet(new ServletHolder(new DispatcherServlet(spring)), "/");
        Server server = new Server(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])));
        server.setHandler(handler);
        server.start();
        System.out.println("the shop is open");
    }

    /** Prints each task that it completes. It throws the first time that it sees a param with the field "flaky". */
    static final class Executor implements TimeTriggerExecutor {
        private final String name;
        private final Set<Object> seen = ConcurrentHashMap.newKeySet();

        Executor(String name) {
            this.name = name;
        }

        @Override
        public void execute(Object param) {
            if (((Map<?, ?>) param).containsKey("flaky") && seen.add(param)) {
                throw new IllegalStateException("the database is away");
            }
            byte[] line = ("ran " + name + " " + JSON.valueToTree(param) + "\n").getBytes(StandardCharsets.UTF_8);
            System.out.write(line, 0, line.length);
        }
    }

    /** Parses a JSON body and writes it again, so that later code does not see the bytes that were sent. */
    static final class Rewriter extends OncePerRequestFilter {
        @Override
        protected void doFilterInternal(HttpServletRequest request, HttpServletResponse response, FilterChain chain)
                throws IOException, ServletException {
            byte[] rewritten = JSON.writeValueAsBytes(JSON.readValue(request.getInputStream(), HashMap.class));
            ServletInputStream body = new Bytes(new ByteArrayInputStream(rewritten));
            chain.doFilter(new HttpServletRequestWrapper(request) {
                @Override
                public ServletInputStream getInputStream() {
                    return body;
                }
            }, response);
        }
    }

    /** Refuses a call as Spring Security does a POST without a CSRF token, and has that filter's place in the order. */
    @Order(-100)
    static final class Guard extends OncePerRequestFilter {
        @Override
        protected void doFilterInternal(HttpServletRequest request, HttpServletResponse response, FilterChain chain)
                throws IOException, ServletException {
            if (request.getRequestURI().startsWith("/open/")) {
                chain.doFilter(request, response);
            } else {
                response.setStatus(403);
            }
        }
    }

    /** These let a test see what the shop does to an ordinary controller. */
    @RestController
    static final class Pages {
        @PostMapping("/open/echo")
        public byte[] echo(@RequestBody byte[] body) {
            return body;
        }

        @PostMapping("/open/throw")
        public void fail() {
            throw new IllegalStateException("the database is away");
        }
    }

    @RestControllerAdvice
    static final class Failures {
        @ExceptionHandler(RuntimeException.class)
        public ResponseEntity<String> asBadRequest(RuntimeException error) {
            return ResponseEntity.badRequest().body(error.getMessage());
        }
    }

    private static final class Bytes extends ServletInputStream {
        private final ByteArrayInputStream bytes;

        Bytes(ByteArrayInputStream bytes) {
            this.bytes = bytes;
        }

        @Override
        public int read() {
            return bytes.read();
        }

        @Override
        public boolean isFinished() {
            return bytes.available() == 0;
        }

        @Override
        public boolean isReady() {
            return true;
        }

        @Override
        public void setReadListener(ReadListener listener) {
            throw new UnsupportedOperationException();
        }
    }
}
