// LocalStack's Kinesis server has no option to choose an interface.
const { Server } = require("net");
const listen = Server.prototype.listen;
Server.prototype.listen = function (first, ...rest) {
  const port = Number(first.port ?? first);
  return listen.call(this, { port, host: "127.0.0.1" }, ...rest.filter((arg) => typeof arg === "function"));
};
