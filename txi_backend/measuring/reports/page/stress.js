// One chart per reading, on one axis of time. Each scenario is a band in the colour of its outcome.
const slices = data.timeline;
const x = slices.map(({ start_s, seconds }) => start_s + seconds / 2);
const ran = data.scenarios.filter(({ seconds }) => seconds >= 0.5);
const shade = ({ passed }) => (passed ? "#0b7a4b" : passed === false ? RED : MUTED);
const band = (scenario) => ({ type: "rect", layer: "below", yref: "paper", y0: 0, y1: 1, x0: scenario.start_s, x1: scenario.start_s + scenario.seconds, fillcolor: shade(scenario), opacity: 0.08, line: { width: 2, color: "#fff" } });
const label = (scenario) => ({ text: scenario.name, x: scenario.start_s + scenario.seconds / 2, yref: "paper", y: 1, yanchor: "bottom", showarrow: false, font: { color: shade(scenario) } });
const line = (name, color, value) => ({ name, x, y: slices.map(value), mode: "lines+markers", marker: { size: 3 }, line: { color, width: 1.5 } });
const bars = (name, color, key) => ({ name, x, y: slices.map((slice) => (slice[key] ?? 0) / slice.seconds), width: slices.map(({ seconds }) => seconds), type: "bar", marker: { color } });
const end = Math.max(...x, ...ran.map(({ start_s, seconds }) => start_s + seconds));
const charts = [
  ["Requests that ended, per second", [bars("served", colour(0), "ok"), bars("refused", colour(1), "refused"), bars("failed", RED, "failed"), bars("txi hung up", "#94a3b8", "hung_up")]],
  ["Latency, ms", [line("longest", colour(1), (slice) => slice.max_latency_ms), line("mean", colour(0), (slice) => slice.mean_latency_ms)]],
  ["Requests in the engine", [line("running and queued", colour(2), (slice) => slice.engine_requests)]],
  ["The server's memory, MiB", [line("memory", colour(3), (slice) => slice.memory_bytes && slice.memory_bytes / 2 ** 20)]],
];
for (const [title, all] of slices.length ? charts : []) {
  const traces = all.filter(({ y }) => y.some(Boolean));
  if (!traces.length) continue;
  const yaxis = axis("", title.startsWith("Latency") ? scale(traces.flatMap(({ y }) => y.filter(Boolean))) : { rangemode: "tozero" });
  const layout = { height: 210, margin: { l: 68, r: 12, t: 22, b: 42 }, barmode: "stack", hovermode: "x unified", shapes: ran.map(band), annotations: ran.map(label) };
  card(element("timeline"), title, traces, { ...layout, xaxis: axis("Seconds", { range: [Math.min(x[0], ...ran.map(({ start_s }) => start_s)) - 1, end + 1] }), yaxis });
  if (traces.length > 1) legend(element("timeline").lastChild, traces.map((trace) => [trace.name, (trace.line ?? trace.marker).color]));
}
drawAll();
