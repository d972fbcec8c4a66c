package org.apache.iceberg.rest;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import org.apache.iceberg.MetadataUpdate;
import org.apache.iceberg.catalog.Namespace;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.inmemory.InMemoryCatalog;
import org.apache.iceberg.rest.requests.CreateNamespaceRequest;
import org.apache.iceberg.rest.requests.CreateTableRequest;
import org.apache.iceberg.rest.requests.UpdateTableRequest;
import org.apache.iceberg.rest.responses.ConfigResponse;

/**
 * A REST catalog on Apache Iceberg's own request handlers, so that each commit is judged as
 * Java-based servers judge it. Metadata stays in memory. The argument is a loopback port.
 *
 * <p>A warehouse is the name of an S3 bucket. Each has a catalog of its own, to keep tests apart.
 */
public class JavaCatalog {
  private static final String ROOT = "/iceberg/v1/";
  private static final Map<String, InMemoryCatalog> CATALOGS = new ConcurrentHashMap<>();
  private static final Map<String, Integer> STATUSES =
      Map.of(
          "NoSuchTableException", 404,
          "NoSuchNamespaceException", 404,
          "AlreadyExistsException", 409,
          "CommitFailedException", 409);

  public static void main(String[] arguments) throws IOException {
    System.setProperty("sun.net.httpserver.nodelay", "true");
    int port = Integer.parseInt(arguments[0]);
    var server = HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), port), 256);
    server.setExecutor(Executors.newFixedThreadPool(8));
    server.createContext(ROOT, JavaCatalog::serve);
    server.start();
  }

  private static void serve(HttpExchange call) throws IOException {
    Object reply;
    int status = 200;
    try {
      reply = answer(call);
    } catch (RuntimeException | IOException error) {
      String type = error.getClass().getSimpleName();
      status = STATUSES.getOrDefault(type, 400);
      reply = Map.of("error", Map.of("message", "" + error.getMessage(), "type", type, "code", status));
    }
    if (reply == null || call.getRequestMethod().equals("HEAD")) {
      call.sendResponseHeaders(status == 200 ? 204 : status, -1);
    } else {
      byte[] body = RESTObjectMapper.mapper().writeValueAsBytes(reply);
      call.getResponseHeaders().set("Content-Type", "application/json");
      call.sendResponseHeaders(status, body.length);
      call.getResponseBody().write(body);
    }
    call.close();
  }

  /** Paths are `config`, or BUCKET/namespaces[/NAME[/tables[/NAME]]]. */
  private static Object answer(HttpExchange call) throws IOException {
    var path = List.of(call.getRequestURI().getRawPath().substring(ROOT.length()).split("/"));
    if (path.equals(List.of("config"))) {
      String bucket = call.getRequestURI().getQuery().replace("warehouse=", "");
      return ConfigResponse.builder().withOverride("prefix", bucket).build();
    }
    var catalog = CATALOGS.computeIfAbsent(path.get(0), JavaCatalog::newCatalog);
    var space = path.size() > 2 ? RESTUtil.decodeNamespace(path.get(2)) : Namespace.empty();
    var table = path.size() > 4 ? TableIdentifier.of(space, RESTUtil.decodeString(path.get(4))) : null;
    switch (call.getRequestMethod().replace("HEAD", "GET") + " " + path.size()) {
      case "POST 2":
        return CatalogHandlers.createNamespace(catalog, body(call, CreateNamespaceRequest.class));
      case "GET 3":
        return CatalogHandlers.loadNamespace(catalog, space);
      case "GET 4":
        return CatalogHandlers.listTables(catalog, space);
      case "POST 4":
        return CatalogHandlers.createTable(catalog, space, body(call, CreateTableRequest.class));
      case "GET 5":
        return CatalogHandlers.loadTable(catalog, table);
      case "POST 5":
        var request = body(call, UpdateTableRequest.class);
        request.updates().forEach(JavaCatalog::judgeAsOlderServers);
        return CatalogHandlers.updateTable(catalog, table, request);
      case "DELETE 5":
        CatalogHandlers.dropTable(catalog, table);
        return null;
      default:
        throw new UnsupportedOperationException(call.getRequestMethod() + " " + call.getRequestURI());
    }
  }

  /** Iceberg before 1.9 has this limit, and many servers still run it. */
  private static void judgeAsOlderServers(MetadataUpdate update) {
    if (update instanceof MetadataUpdate.RemoveSnapshots removal && removal.snapshotIds().size() != 1) {
      throw new IllegalArgumentException("remove-snapshots takes exactly one id");
    }
  }

  private static InMemoryCatalog newCatalog(String bucket) {
    var catalog = new InMemoryCatalog();
    catalog.initialize(bucket, Map.of("warehouse", "s3://" + bucket));
    return catalog;
  }

  private static <T extends RESTRequest> T body(HttpExchange call, Class<T> type) throws IOException {
    T request = RESTObjectMapper.mapper().readValue(call.getRequestBody(), type);
    request.validate();
    return request;
  }
}
