// Plots the last minute of the server's metrics, which cover all of its clients.
import { readMetrics } from "./api.js";
import { byId } from "./dom.js";
import { Plot } from "./plot.js";

const PERIOD_SECONDS = 1;
const WINDOW_SECONDS = 60;

const digits = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
const duration = (seconds) =>
  seconds < 1 ? `${digits(seconds * 1000)} ms` : `${digits(seconds)} s`;

// A counter that fell belongs to a server that was restarted.
function growth(name, now, before) {
  return now[name] >= before?.[name] ? now[name] - before[name] : NaN;
}

const rateOf = (name) => (now, before) => growth(name, now, before) / growth("time", now, before);
const meanOf = (name) => (now, before) =>
  growth(`${name}_sum`, now, before) / growth(`${name}_count`, now, before);

const SERIES = [
  {
    title: "Throughput",
    kind: "throughput",
    format: (rate) => `${digits(rate)} tok/s`,
    measure: rateOf("generation_tokens_total"),
  },
  {
    title: "First token",
    kind: "latency",
    format: duration,
    measure: meanOf("time_to_first_token_seconds"),
  },
  {
    title: "Between tokens",
    kind: "latency",
    format: duration,
    measure: meanOf("inter_token_latency_seconds"),
  },
  {
    title: "KV cache",
    kind: "memory",
    format: (share) => `${digits(share * 100)}%`,
    measure: (now) => now.kv_cache_usage_perc,
  },
];

// The metrics by name, less the prefix. Those that are used here have one series each.
function parse(text) {
  const lines = text.matchAll(/^vllm:(\w+)(?:\{.*\})? (\S+)$/gm);
  return Object.fromEntries(Array.from(lines, ([, name, value]) => [name, Number(value)]));
}

// Calls `onReturn` when the server answers again after it has not.
export function startMonitor(onReturn) {
  const plots = SERIES.map((series) => new Plot(series));
  byId("plots").append(...plots.map((plot) => plot.element));
  let samples = [];

  async function update() {
    const text = await readMetrics().catch(() => "");
    const time = performance.now() / 1000;
    const now = { ...parse(text), time, online: text !== "" };
    if (now.online && samples.at(-1)?.online === false) onReturn();
    samples = [...samples.filter((sample) => sample.time > time - WINDOW_SECONDS), now];
    byId("load").textContent = now.online
      ? `${now.num_requests_running} running · ${now.num_requests_waiting} waiting`
      : "no answer";
    SERIES.forEach(({ measure }, index) => {
      const points = samples.map((each, i) => ({ x: each.time, y: measure(each, samples[i - 1]) }));
      plots[index].draw(points, time - WINDOW_SECONDS, time);
    });
  }

  async function poll() {
    if (!document.hidden) await update();
    setTimeout(poll, PERIOD_SECONDS * 1000);
  }
  poll();
}
