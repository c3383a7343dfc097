// The oidc-provider package on loopback. Its arguments are a node_modules folder and the console's redirect URI.
import { createServer } from "node:http";
import { pathToFileURL } from "node:url";

const [modules, redirect] = process.argv.slice(2);
const { default: Provider } = await import(pathToFileURL(`${modules}/oidc-provider/lib/index.js`));
const GROUPS = { ann: ["staff", "approvers"], bob: ["staff"] };

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  console.log(issuer);
  const provider = new Provider(issuer, {
    clients: [{ client_id: "console", client_secret: "a secret: with+signs", redirect_uris: [redirect] }],
    pkce: { required: () => true },
    claims: { email: ["email", "email_verified"], groups: ["groups"] },
    findAccount: (_, sub) => ({
      accountId: sub,
      claims: () => ({ sub, email: `${sub}@example.com`, email_verified: true, groups: GROUPS[sub] }),
    }),
  });
  server.on("request", provider.callback());
});
