// Draws the charts of a run, a matrix or a tune, with the helpers of plots.js.
const single = data.single;
const SYMBOLS = { invalid: "x", missed: "circle-open", overloaded: "circle-open" };

function curve(points, run, chart) {
  // Label a load once, and only where its label has room.
  const xs = points.map((point) => point.x);
  const room = Math.max(...xs) / 7;
  const labelled = [];
  const text = points.map((point) => {
    const near = (other) => Math.abs(other.x - point.x) < room && Math.abs(Math.log(other.y / point.y)) < 0.4;
    if (!single || labelled.some((other) => other.load === point.load || near(other))) return "";
    labelled.push(point);
    return point.load;
  });
  return {
    x: xs,
    y: points.map((point) => point.y),
    text,
    hovertext: points.map((point) => `${wrapped(data.labels[run])}<br>${point.load}: ${point.status}`),
    hovertemplate: `%{hovertext}<br>%{x:,.4~r} ${chart.unit}, %{y:,.4~r} ${chart.y_unit}<extra></extra>`,
    mode: "lines+markers+text",
    textposition: "top left",
    cliponaxis: false,
    line: { color: colour(run), width: 2 },
    marker: { size: 9, line: { width: points.map((point) => (SYMBOLS[point.status] === "circle-open" ? 2 : 0)) }, symbol: points.map((point) => SYMBOLS[point.status] ?? "circle") },
  };
}

function curves(parent) {
  for (const { runs, charts } of data.curves) {
    if (!single) legend(parent, runs.map((run) => [data.labels[run], colour(run)]));
    const row = add(parent, "div", "charts");
    for (const chart of charts) {
      const values = [...chart.lines.flat().map((point) => point.y), ...chart.slo];
      const yaxis = axis("", scale(values));
      if (!yaxis.type) yaxis.range = [0, Math.max(...values) * 1.12];
      const shapes = chart.slo.map((limit) => ({
        type: "line", xref: "paper", x0: 0, x1: 1, y0: limit, y1: limit,
        line: { color: RED, width: 1.5, dash: "dash" },
        label: { text: `SLO ${limit.toLocaleString("en")} ${chart.y_unit}`, textposition: "start", yanchor: "bottom", font: { color: RED } },
      }));
      const traces = chart.lines.map((points, index) => curve(points, runs[index], chart));
      card(row, chart.title, traces, { xaxis: axis(chart.unit, { rangemode: "tozero" }), yaxis, shapes });
    }
  }
}

function frontier(parent) {
  const { runs, lines, best, chosen, unit } = data.frontier;
  legend(parent, runs.map((run) => [data.labels[run], colour(run)]));
  const band = {
    x: best.map((point) => point.x), y: best.map((point) => point.y), name: "frontier", hoverinfo: "skip",
    mode: "lines+markers", line: { color: "#dde2ea", width: 14 }, marker: { size: 14 }, cliponaxis: false,
  };
  const traces = lines.map((points, index) => curve(points, runs[index], { unit: "tokens/s per user", y_unit: unit }));
  const annotations = chosen ? [{
    x: chosen.x, y: chosen.y, text: `<b>the choice</b> (${chosen.load})`, font: { color: "#182230" },
    ax: 26, ay: -30, xanchor: "left", arrowwidth: 1, arrowcolor: MUTED, standoff: 6,
  }] : [];
  const [right, top] = ["x", "y"].map((side) => Math.max(...lines.flat().map((point) => point[side])));
  const xaxis = axis("output tokens/s per user", { range: [0, right * 1.06] });
  const yaxis = axis("", { range: [0, top * 1.16], tickformat: ",~g" });
  card(parent, unit[0].toUpperCase() + unit.slice(1), [band, ...traces], { height: 360, xaxis, yaxis, annotations });
}

function sizing(row) {
  const { unit, counted, traffic, target } = data.sizing;
  for (const [key, title, tickprefix] of [["counts", counted, ""], ["costs", "Cost per hour", "$"]]) {
    const values = data.sizing[key];
    if (!values) continue;
    const steps = {
      x: [0, ...traffic], y: [values[0], ...values], mode: "lines", line: { color: colour(0), width: 2, shape: "vh" },
      hovertemplate: `up to %{x:,.3~r} ${unit}: ${tickprefix}%{y:,.4~r}<extra></extra>`,
    };
    const point = {
      x: [target.traffic], y: [target[key]], text: ["target"], mode: "markers+text", textposition: "top center",
      marker: { size: 10, color: colour(1) }, hovertemplate: `%{x:,.4~r} ${unit}: ${tickprefix}%{y:,.4~r}<extra></extra>`,
    };
    const whole = key === "counts" ? { dtick: Math.ceil(values.at(-1) / 8) } : {};
    card(row, title, [steps, point], { xaxis: axis(unit, { rangemode: "tozero" }), yaxis: axis("", { rangemode: "tozero", tickprefix, ...whole }) });
  }
}

// The name and the colour of a line that stands for one load of a single run, or for one run of several.
const named = (line, index) => ({
  ...line,
  name: single ? line.load : `${data.labels[line.run]} (${line.load})`,
  shade: colour(single ? index : line.run),
});

function turns(parent) {
  const lines = data.turns.map(named);
  legend(parent, lines.map((line) => [line.name, line.shade]));
  const traces = (key, unit, dash) => lines.filter((line) => line[key].some((value) => value !== null)).map((line) => ({
    x: line.turns, y: line[key], hovertext: wrapped(line.name), cliponaxis: false,
    hovertemplate: `%{hovertext}<br>turn %{x}: %{y:,.3~r}${unit}<extra></extra>`,
    mode: dash ? "lines" : "lines+markers", line: { color: line.shade, width: 2, dash },
  }));
  const xaxis = () => axis("turn", { tick0: 1, dtick: Math.ceil(Math.max(...lines.flatMap((line) => line.turns)) / 10), zeroline: false });
  const row = add(parent, "div", "charts");
  const times = traces("ttft", " ms");
  const shares = [...traces("ideal", "% with an ideal cache", "dot"), ...traces("cached", "% cached")];
  if (times.length) card(row, "Time to first token, p50 (ms)", times, { xaxis: xaxis(), yaxis: axis("", scale(times.flatMap((trace) => trace.y))) });
  if (shares.length) card(row, "Input tokens from the prefix cache", shares, { xaxis: xaxis(), yaxis: axis("", { ticksuffix: "%", range: [0, 103], dtick: 25 }) });
}

function distributions(parent) {
  const lines = data.distributions.map(named);
  legend(parent, lines.map((line) => [line.name, line.shade]));
  const row = add(parent, "div", "charts");
  for (const [metric, { title, unit }] of Object.entries(data.metrics)) {
    const traces = lines.filter((line) => line.values[metric]).map((line) => ({
      x: line.values[metric],
      y: data.percentiles,
      hovertext: wrapped(line.name),
      hovertemplate: `%{hovertext}<br>p%{y}: %{x:,.3~r} ${unit}<extra></extra>`,
      mode: "lines",
      line: { color: line.shade, width: 2 },
    }));
    if (!traces.length) continue;
    const xaxis = axis(unit, scale(traces.flatMap((trace) => trace.x)));
    card(row, title, traces, { height: 250, xaxis, yaxis: axis("", { ticksuffix: "%", range: [0, 103], dtick: 25 }) });
  }
}

function timeline(run) {
  const { bands, panels } = data.timelines[run];
  const count = Object.keys(panels).length;
  const end = bands.at(-1).to;
  const traces = [];
  const width = element("timeline").clientWidth - 68;
  const narrow = width < 480;
  const layout = {
    height: 60 + (narrow ? 132 : 108) * count,
    margin: { l: 56, r: 12, t: narrow ? 60 : 46, b: 42 },
    hovermode: "x",
    xaxis: axis("seconds", { anchor: `y${count > 1 ? count : ""}`, range: [0, end], showgrid: false, zeroline: false }),
    shapes: bands.filter((_, index) => index % 2).map((band) => ({
      type: "rect", yref: "paper", y0: 0, y1: 1, x0: band.from, x1: band.to,
      fillcolor: "#182230", opacity: 0.04, line: { width: 0 }, layer: "below",
    })),
    annotations: bands.filter((band) => (band.to - band.from) / end * width > 7 * band.label.length).map((band) => ({
      text: band.label, x: (band.from + band.to) / 2, yref: "paper", y: 1, yanchor: "bottom", yshift: narrow ? 36 : 22, showarrow: false,
    })),
  };
  Object.entries(panels).forEach(([title, lines], index) => {
    const suffix = index ? index + 1 : "";
    const filled = narrow ? 0.62 : 0.72;
    const pitch = 1 / (count - 1 + filled);
    const top = 1 - index * pitch;
    layout[`yaxis${suffix}`] = axis("", { domain: [Math.max(0, top - filled * pitch), top], rangemode: "tozero", nticks: 4 });
    const key = Object.entries(lines).map(([name, pieces], line) => {
      const shade = name === "failed" ? RED : colour(line);
      // A null between stages breaks the line there.
      const [x, y] = ["x", "y"].map((side) => pieces.flatMap((piece) => [...piece[side], null]));
      const mode = pieces.some((piece) => piece.x.length < 4) ? "lines+markers" : "lines";
      const hovertemplate = `%{y:,.3~r} ${name}<extra></extra>`;
      traces.push({ x, y, mode, hovertemplate, yaxis: `y${suffix}`, line: { color: shade, width: 1.6 }, marker: { size: 4 } });
      return `<span style="color:${shade}">● ${name}</span>`;
    });
    layout.annotations.push({
      text: `<b>${title}</b>${narrow ? "<br>" : "   "}${key.join("   ")}`, font: { color: "#182230", size: narrow ? 11 : 12 },
      showarrow: false, align: "left", xshift: narrow ? -48 : 0,
      xref: "paper", x: 0, xanchor: "left", yref: "paper", y: top, yanchor: "bottom",
    });
  });
  return plot("timeline", traces, layout);
}

function startup(element) {
  const rows = data.labels.map((_, index) => index);
  const traces = Object.entries(data.startup).map(([name, seconds], index) => ({
    type: "bar", orientation: "h", name, x: seconds, y: rows, marker: { color: colour(index) },
    texttemplate: "%{x:,.2f} s", textposition: "inside", insidetextanchor: "middle", textangle: 0, textfont: { color: "#fff" },
    hovertemplate: `${name}: %{x:,.2f} s<extra></extra>`,
  }));
  const ticktext = data.labels.map((label) => wrapped(label, innerWidth < 640 ? 20 : 60));
  return plot(element, traces, {
    barmode: "stack",
    height: 90 + 34 * rows.length,
    uniformtext: { mode: "hide", minsize: 11 },
    showlegend: true,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
    xaxis: axis("seconds"),
    yaxis: axis("", { tickvals: rows, ticktext, autorange: "reversed", visible: !single, showgrid: false, zeroline: false }),
  });
}

if (element("sizing")) sizing(element("sizing"));
if (element("frontier")) frontier(element("frontier"));
if (element("turns")) turns(element("turns"));
if (element("curves")) curves(element("curves"));
if (element("distributions")) distributions(element("distributions"));
if (element("timeline")) {
  const choice = element("timeline-run");
  choice.addEventListener("change", () => timeline(choice.value));
  pending.push(() => timeline(choice.value));
}
if (element("startup")) pending.push(() => startup(element("startup")));
drawAll();
