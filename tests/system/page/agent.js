// An agent on mock mounts, which ends with its test.

import { execFile, execFileSync, spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { setTimeout as pause } from "node:timers/promises";
import { promisify } from "node:util";

/** Text that would do something in a page or a metrics file, if it got there raw. */
export const ODD_TEXT = '<b id="odd">"\\&amp;</b>';

/** Each client's token is `token-` and its key here. */
const CLIENTS = { admin: "ops", vision: "vision", speech: "speech", odd: `${ODD_TEXT}\n` };

export const range = (count) => [...Array(count).keys()];
export const inHours = (hours) => new Date(Date.now() + hours * 3600000).toISOString();

const digestOf = (key) => createHash("sha256").update(`token-${key}`).digest("hex");

export async function eventually(what, holds) {
  const deadline = Date.now() + 60000;
  while (!(await holds())) {
    if (Date.now() > deadline) throw new Error(`gave up waiting for ${what}`);
    await pause(25);
  }
}

/** Below the range that the kernel gives to outgoing connections, so it stays free through a restart. */
export async function freePort() {
  for (;;) {
    const port = 10000 + Math.floor(Math.random() * 20000);
    const server = createServer().listen(port, "127.0.0.1");
    if (await once(server, "listening").catch(() => false)) {
      await once(server.close(), "close");
      return port;
    }
  }
}

/** Describes NVIDIA cards below a folder, with the stand-in for NVML. Gives the settings that find them. */
function scriptCards(folder, count) {
  const version = "570.86.15";
  const files = {
    "proc/devices": "Character devices:\n195 nvidia\n",
    "proc/driver/nvidia/version": `NVRM version: NVIDIA UNIX Kernel Module  ${version}  Release Build\n`,
    script: `driver version ${version}\n`,
  };
  for (let card = 0; card < count; card++) {
    const [address, uuid] = [`0000:1${card}:00.0`, `GPU-0000000${card}-0000-4000-8000-00000000cafe`];
    files[`proc/driver/nvidia/gpus/${address}/information`] =
      `Model: NVIDIA H100\nGPU UUID: ${uuid}\nBus Location: ${address}\nDevice Minor: ${card}\n`;
    const facts = [`uuid ${uuid}`, "name NVIDIA H100", "memory 81559 480", "use 0", "temperature 31 92 89", "energy 9"];
    files.script += facts.map((fact) => `${address} ${fact}\n`).join("");
  }
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), text);
  }
  const flags = ["-shared", "-fPIC", `-DSCRIPT="${folder}/script"`, `-DVERSION="${version}"`];
  execFileSync("cc", [...flags, "-o", `${folder}/nvml.so`, new URL("../../hardware/nvml.c", import.meta.url).pathname]);
  return `gpus = { host_root = "${folder}", nvml_library = "${folder}/nvml.so" }`;
}

/** Its GPUs are simulated ones, or with `nvidia` cards that have readings. `more` is lines of settings. */
export async function startAgent(test, { gpus = 8, anonymous = true, nvidia = false, owners = [], more = "" } = {}) {
  const [folder, port] = [mkdtempSync(join(tmpdir(), "gpufence-page-")), await freePort()];
  mkdirSync(join(folder, "devices"));
  writeFileSync(join(folder, "mtab"), `none ${folder}/devices cgroup rw,devices 0 0\n`);
  const clients = [...Object.entries(CLIENTS), ...owners.map((name) => [name, name])].map(([key, name]) => {
    return `{ name = ${JSON.stringify(name)}, role = "admin", token_sha256 = "${digestOf(key)}" }`;
  });
  const settings = `state_dir = "${folder}/state"
    node.name = "gpu-07"
    cgroups.mtab = "${folder}/mtab"
    cgroups.reconcile_interval_ms = 200
    ${nvidia ? scriptCards(folder, gpus) : ""}
    ${more}
    [api]
    socket = "${folder}/api.sock"
    listen = "127.0.0.1:${port}"
    anonymous_read = ${anonymous}
    clients = [${clients.join(", ")}]`;
  writeFileSync(join(folder, "config.toml"), settings);

  let child;
  const agent = {
    folder,
    url: `http://127.0.0.1:${port}/`,
    async start() {
      const args = ["serve", ...(nvidia ? [] : ["--simulate", String(gpus)]), "--config", join(folder, "config.toml")];
      child = spawn(process.env.GPUFENCE_BIN, args, { stdio: "ignore" });
      const isReady = async () => (await fetch(`${agent.url}readyz`).catch(() => ({}))).ok;
      await eventually("the agent to be ready", isReady);
    },
    signal: (name) => child.kill(name),
    /** Adds a line to what the stand-in for NVML says. It goes by the first that fits. */
    script(line) {
      writeFileSync(join(folder, "next"), `${line}\n${readFileSync(join(folder, "script"))}`);
      renameSync(join(folder, "next"), join(folder, "script"));
    },
    revoke(client) {
      writeFileSync(join(folder, "config.toml"), settings.replace(digestOf(client), digestOf("nobody")));
      child.kill("SIGHUP");
    },
    async stop() {
      child.kill("SIGCONT");
      if (child.exitCode === null && child.signalCode === null) await Promise.all([once(child, "exit"), child.kill()]);
    },
    async call(method, path, body, client = "admin") {
      const headers = { Authorization: `Bearer token-${client}`, Connection: "close" };
      const answer = await fetch(agent.url + path, { method, headers, body: JSON.stringify(body) });
      const text = await answer.text();
      if (!answer.ok) throw new Error(`${method} ${path}: ${text}`);
      return text;
    },
    get: async (path) => JSON.parse(await agent.call("GET", `v1/${path}`)),
    /** Runs a program in the agent's folder, as the test's own user, and gives what it prints. */
    async run(program, ...args) {
      const env = { ...process.env, GPUFENCE_AGENT: join(folder, "api.sock") };
      return (await promisify(execFile)(program, args, { cwd: folder, env })).stdout;
    },
    cli: (...args) => agent.run(process.env.GPUFENCE_BIN, ...args),
    submit: (id, flags, script) => agent.cli("submit", "--id", id, ...flags, "--", "sh", "-c", script),
    ended: (id) => eventually(`${id} to end`, async () => (await agent.get(`jobs/${id}`)).ended_at),
    grant: (id, request, client) => agent.call("PUT", `v1/allocations/${id}`, request, client),
    release: (id) => agent.call("DELETE", `v1/allocations/${id}`),
  };
  test.after(async () => {
    await agent.stop();
    rmSync(folder, { recursive: true });
  });
  await agent.start();
  return agent;
}
