// An agent on the TypeScript SDK. It takes one order a line, and reports on each in one line.

const { createInterface } = require("node:readline");
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ErrorCode } = require("@modelcontextprotocol/sdk/types.js");

const report = (fields) => console.log(JSON.stringify(fields));

async function connect(url) {
  const client = new Client({ name: "agent", version: "1" });
  await client.connect(new StreamableHTTPClientTransport(url));
  // It checks results only against schemas that it has listed.
  await client.listTools();
  report({ session: client.transport.sessionId });
  return client;
}

async function call(client, order) {
  try {
    const params = { name: order.tool, arguments: order.arguments };
    report({ result: await client.callTool(params, undefined, { timeout: order.seconds * 1000 }) });
  } catch (error) {
    if (error.code !== ErrorCode.RequestTimeout) throw error;
    report({ timed_out: true });
  }
}

async function main(url) {
  let client = await connect(url);
  for await (const line of createInterface({ input: process.stdin })) {
    const order = JSON.parse(line);
    if (order === "reconnect") {
      await client.transport.terminateSession();
      await client.close();
      client = await connect(url);
    } else {
      await call(client, order);
    }
  }
  await client.close();
}

main(new URL(process.argv[2]));
