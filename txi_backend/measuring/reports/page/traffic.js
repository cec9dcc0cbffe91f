// The rate over time, with the workload's window shaded, and one chart for each distribution.
const { rate, window: chosen, conversations } = data;
const isAll = chosen.duration_s === data.duration_s;
if (rate.over_time.length > 1) {
  const at = (seconds) => (data.started_at ? new Date((data.started_at + seconds) * 1000).toISOString().slice(0, -1) : seconds);
  const y = [...rate.over_time, rate.over_time.at(-1)];
  const x = y.map((_, step) => at(Math.min(step * rate.step_s, data.duration_s)));
  const line = { x, y, mode: "lines", fill: "tozeroy", fillcolor: "#2563eb22", line: { color: colour(0), width: 1.5, shape: "hv" }, hovertemplate: "%{x}<br>%{y:,.3~r} requests/s<extra></extra>" };
  const shade = { type: "rect", yref: "paper", y0: 0, y1: 1, x0: at(chosen.offset_s), x1: at(chosen.offset_s + chosen.duration_s), fillcolor: colour(1), opacity: 0.3, line: { color: colour(1), width: 2 } };
  const layout = { height: 250, shapes: isAll ? [] : [shade], xaxis: axis(data.started_at ? "Time, UTC" : "Seconds"), yaxis: axis("", { rangemode: "tozero" }) };
  card(element("rate"), `Requests per second${isAll ? "" : "; the workload is the shaded window"}`, [line], layout);
}
const hasTurns = conversations?.turns.max > 1;
const distributions = [
  ["Input tokens", chosen.input_tokens, data.input_tokens],
  ["Output tokens", chosen.output_tokens, data.output_tokens],
  ["Turns of a conversation", hasTurns && conversations.turns],
  ["Think time, s", conversations?.think_s],
].filter(([, own]) => own);
for (const [title, own, all] of distributions) {
  const both = all && all.mean !== own.mean;
  const line = ({ percentiles }, name, color) => ({ y: percentiles, name, mode: "lines", line: { color }, hovertemplate: "p%{x}: %{y:,.4~r}<extra></extra>" });
  const lines = both ? [line(all, "all", colour(0)), line(own, "window", colour(1))] : [line(own, "", colour(0))];
  const layout = { height: 230, showlegend: Boolean(both), legend: { x: 0.02, y: 1 }, xaxis: axis("Percentile"), yaxis: axis("", scale(lines.flatMap(({ y }) => y))) };
  card(element("distributions"), title, lines, layout);
}
if (distributions.length === 4) element("distributions").style.gridTemplateColumns = "repeat(auto-fit, minmax(min(230px, 100%), 1fr))";
drawAll();
