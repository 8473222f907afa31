// A gateway on Apify's proxy-chain. Each exit is a source address on loopback, which a session keeps.
// It takes its port and its password, and prints the bytes of its closed connections on SIGUSR2.

import process from "node:process";
import { Server } from "proxy-chain";

const [port, secret] = process.argv.slice(2);

/** @type {Map<string, string>} */
const sessions = new Map();
let exits = 0;
let bytes = 0;

/**
 * @param {string} username
 * @returns {string}
 */
function exitFor(username) {
  exits += 1;
  const fresh = `127.1.${Math.floor(exits / 250)}.${(exits % 250) + 1}`;
  const session = /-sid-(\w+)/.exec(username)?.[1];
  if (session === undefined) {
    return fresh;
  }
  const exit = sessions.get(session) ?? fresh;
  sessions.set(session, exit);
  return exit;
}

const server = new Server({
  host: "127.0.0.1",
  port: Number(port),
  prepareRequestFunction: ({ username, password }) => ({
    requestAuthentication: password !== secret,
    localAddress: exitFor(username),
  }),
});
server.on("connectionClosed", (/** @type {{ stats: import("proxy-chain").ConnectionStats }} */ { stats }) => {
  bytes += stats.srcTxBytes + stats.srcRxBytes;
});
process.on("SIGUSR2", () => process.stdout.write(`say:${bytes}\n`));
await server.listen();
process.stdout.write("say:listening\n");
