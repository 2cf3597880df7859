// Reads the embedded data and draws the plots for the selected filters.

const { strings, cells: packedCells } = JSON.parse(document.getElementById("data").textContent);
const cells = packedCells.map(([collective, conditions, arrival, nodeCount, ranksPerNode, rankCount, bytes, points]) => ({
  collective: strings[collective], conditions: strings[conditions], arrival: strings[arrival] || "balanced", nodeCount, ranksPerNode, rankCount, bytes,
  layout: `${nodeCount}x${ranksPerNode}${rankCount === nodeCount * ranksPerNode ? "" : ` (${rankCount} ranks)`}`,
  points: points.map(([name, [latency, low, high, elapsed, bound, energy]]) => ({ name: strings[name], latency, low, high, elapsed, bound, energy }))
    .sort((a, b) => a.latency - b.latency),
}));

const FILTERS = { collective: "Collective", conditions: "Conditions", layout: "Nodes x ranks", arrival: "Arrivals", bytes: "Size" };
const SIZE_AXIS = { title: "Message size", base: 2, format: formatSize };
const LATENCY_AXIS = { title: "Latency", base: 10, format: formatDuration };
const OTHER_STYLE = { color: "#8c959f", marker: "M-4 -1h8v2h-8z" };
const selection = { collective: "allreduce", arrival: "balanced" };

const distinct = (values) => [...new Set(values)];
const ascending = (values) => distinct(values).sort((a, b) => a - b);
const findPoint = (cell, name) => cell.points.find((point) => point.name === name);
const computeSpeedup = (cell) => findPoint(cell, "default")?.latency / cell.points[0].latency;
// The cells that match the selection in every filter except `ignoredKeys`.
const filterCells = (...ignoredKeys) => cells.filter((cell) => Object.keys(FILTERS).every((key) => ignoredKeys.includes(key) || cell[key] === selection[key]));

// The bytes that must cross each rank's link, as nccl-tests counts them.
function computeBusBytes({ collective, rankCount, bytes }) {
  const blocks = ["allgather", "alltoall", "gather", "scatter", "reduce_scatter_block"].includes(collective) ? rankCount - 1 : NaN;
  const factors = { allreduce: (2 * (rankCount - 1)) / rankCount, reduce_scatter: (rankCount - 1) / rankCount, bcast: 1, reduce: 1 };
  return bytes * (Object.hasOwn(factors, collective) ? factors[collective] : blocks);
}

// The default, and the algorithms that are most often fastest or nearly so.
function assignStyles(cells) {
  const scores = new Map();
  for (const { points } of cells)
    for (const [index, { name, latency }] of points.entries())
      scores.set(name, (scores.get(name) ?? 0) + (index === 0) + 0.1 * (points[0].latency / latency) ** 4);
  const best = [...scores.keys()].filter((name) => name !== "default").sort((a, b) => scores.get(b) - scores.get(a));
  return new Map([["default", { color: TEXT_COLOR, marker: CIRCLE_MARKER, dashes: "5 3" }],
    ...best.slice(0, COLORS.length).map((name, index) => [name, { color: COLORS[index], marker: MARKERS[index] }])]);
}

function formatTooltip(cell, { name, latency, low, high, elapsed, bound, energy }) {
  return [`${name}: ${cell.bytes} B on ${cell.layout}, ${cell.arrival}`, `latency ${latency} µs${low ? ` (${low} to ${high})` : ""}`,
    elapsed && `elapsed ${elapsed} µs`, energy && `energy ${energy} J`, bound && `${formatNumber(100 * bound)}% of the bound`].filter(Boolean).join("\n");
}

// `getCoordinates` returns a point's { x, y, low, high }. Points without valid coordinates are
// omitted.
function buildSeries(styles, cells, getCoordinates) {
  const toPlotPoints = (cell, point) => (point ? [{ ...getCoordinates(cell, point), tooltip: formatTooltip(cell, point) }] : []);
  return [...styles].map(([name, style]) => ({ name, style,
    points: cells.flatMap((cell) => toPlotPoints(cell, findPoint(cell, name))).filter(({ x, y }) => x >= 0 && y > 0).sort((a, b) => a.x - b.x),
  })).filter(({ points }) => points.length);
}

function createFastestFigure(styles, subtitle) {
  const shownCells = filterCells("layout", "bytes");
  const [rows, sizes] = [distinct(shownCells.map((cell) => cell.layout)).reverse(), ascending(shownCells.map((cell) => cell.bytes))];
  const getLegendEntry = ({ points: [{ name }] }) => (styles.has(name) ? { name, style: styles.get(name) } : { name: "other", style: OTHER_STYLE });
  const drawing = drawTiles({ title: "Fastest algorithm", subtitle, rows, columns: sizes.map(formatSize),
    entries: [...new Map(shownCells.map(getLegendEntry).map((entry) => [entry.name, entry])).values()],
    cells: shownCells.map((cell) => ({ row: rows.indexOf(cell.layout), column: sizes.indexOf(cell.bytes), style: getLegendEntry(cell).style,
      text: computeSpeedup(cell) ? `${computeSpeedup(cell).toFixed(computeSpeedup(cell) < 10 ? 1 : 0)}x` : "", tooltip: formatTooltip(cell, cell.points[0]) })) });
  return createFigure("winners", drawing, "The fastest algorithm for each layout and size, with its speedup over the default.", { class: "wide" });
}

function createFigures() {
  const styles = assignStyles(filterCells("layout", "bytes", "arrival"));
  const formatSubtitle = (...ignoredKeys) => Object.keys(FILTERS).filter((key) => !ignoredKeys.includes(key))
    .sort((a, b) => (a === "conditions") - (b === "conditions")).map((key) => (key === "bytes" ? formatSize(selection.bytes) : selection[key])).join(", ");
  const missingPlotNotes = [];
  const createChart = (name, caption, missingReason, options) => {
    if (options.series.length) return createFigure(name, drawPlot(options), caption);
    missingPlotNotes.push(html("p", { class: "muted absent" }, `${options.title}: ${missingReason}.`));
    return [];
  };
  const latencyAgainst = (x) => (cell, { latency, low, high }) => ({ x: x(cell), y: latency, low, high });
  const keepIfMultiple = (cells) => (cells.length > 1 ? cells : []);
  // A size of zero, as a barrier's, is drawn at one byte.
  const getPlotBytes = (cell) => Math.max(cell.bytes, 1);
  const [bySize, [selectedCell]] = [filterCells("bytes"), filterCells()];
  const arrivals = filterCells("arrival");
  const computeBandwidth = (cell, time) => computeBusBytes(cell) / time / 1000;
  return [
    createChart("latency", "Medians. A band is their 95% confidence interval, or the range of repeated rows.", "no latencies were recorded",
      { title: "Latency", subtitle: formatSubtitle("bytes"), x: SIZE_AXIS, y: LATENCY_AXIS, series: buildSeries(styles, bySize, latencyAgainst(getPlotBytes)) }),
    createChart("bandwidth", "The data that must cross each rank's link, divided by the latency.", "not defined for this collective",
      { title: "Bus bandwidth", subtitle: formatSubtitle("bytes"), x: SIZE_AXIS, y: { title: "GB/s" },
        series: buildSeries(styles, bySize, (cell, { latency, low, high }) =>
          ({ x: getPlotBytes(cell), y: computeBandwidth(cell, latency), low: high && computeBandwidth(cell, high), high: low && computeBandwidth(cell, low) })) }),
    createFastestFigure(styles, formatSubtitle("layout", "bytes")),
    createChart("scaling", `At the selected size, with ranks per node held at ${selectedCell.ranksPerNode}.`, "only one node count was measured",
      { title: "Scaling with nodes", subtitle: formatSubtitle("layout"), x: { title: "Nodes", base: 2, format: String }, y: LATENCY_AXIS,
        series: buildSeries(styles, keepIfMultiple(filterCells("layout").filter((cell) => cell.ranksPerNode === selectedCell.ranksPerNode)), latencyAgainst((cell) => cell.nodeCount)) }),
    createChart("arrivals", "Last finish minus last arrival, under each pattern.", "only one pattern was measured",
      { title: "Sensitivity to arrivals", subtitle: formatSubtitle("arrival"), x: { title: "Arrival pattern", names: arrivals.map((cell) => cell.arrival) }, y: LATENCY_AXIS,
        series: buildSeries(styles, keepIfMultiple(arrivals), latencyAgainst((cell) => arrivals.indexOf(cell))) }),
    createChart("energy", "For one call, over all nodes. Lower left is better.", "no energy was recorded",
      { title: "Energy against latency", subtitle: formatSubtitle(), x: LATENCY_AXIS, y: { title: "Energy (J)", base: 10 }, isConnected: false,
        series: buildSeries(styles, [selectedCell], (_, { latency, energy }) => ({ x: latency, y: energy })) }),
    createChart("bound", "The lower bound from the topology's link bandwidths, as a percentage of the latency.", "the site names no topology",
      { title: "Bound efficiency", subtitle: formatSubtitle("bytes"), x: SIZE_AXIS, y: { title: "Efficiency (% of the bound)" },
        series: buildSeries(styles, bySize, (cell, { bound }) => ({ x: getPlotBytes(cell), y: 100 * bound })) }),
    missingPlotNotes,
  ].flat();
}

function createValueTable() {
  const [cell] = filterCells();
  const columns = { latency: "Latency (µs)", low: "Lower limit", high: "Upper limit", elapsed: "Elapsed (µs)", energy: "Energy (J)", bound: "Bound efficiency" };
  const presentKeys = Object.keys(columns).filter((key) => cell.points.some((point) => point[key] != null));
  const createNumberCell = (tag, text) => html(tag, { class: "number" }, String(text ?? ""));
  const reference = findPoint(cell, "default");
  return [html("p", { class: "muted" }, `${cell.collective} of ${cell.bytes} B on ${cell.layout}, ${cell.arrival} (${cell.conditions}). Hover over a marker to see its values.`),
    html("table", {}, html("tr", {}, html("th", {}, "Algorithm"), presentKeys.map((key) => createNumberCell("th", columns[key])), createNumberCell("th", "Speedup")),
      cell.points.map((point) => html("tr", {}, html("td", {}, point.name), presentKeys.map((key) => createNumberCell("td", point[key])),
        createNumberCell("td", reference && `${(reference.latency / point.latency).toFixed(2)}x`))))];
}

// Each menu offers the values that the preceding filters leave. The largest layout and size are
// preselected.
function render() {
  let remainingCells = cells;
  const menus = Object.entries(FILTERS).map(([key, title]) => {
    const choices = distinct(remainingCells.map((cell) => cell[key]));
    if (!choices.includes(selection[key])) selection[key] = choices.at(key === "layout" || key === "bytes" ? -1 : 0);
    remainingCells = remainingCells.filter((cell) => cell[key] === selection[key]);
    const menu = html("select", { name: key }, choices.map((value) => html("option", {}, key === "bytes" ? formatSize(value) : value)));
    menu.selectedIndex = choices.indexOf(selection[key]);
    menu.onchange = () => {
      selection[key] = choices[menu.selectedIndex];
      render();
      document.querySelector(`select[name=${key}]`).focus();
    };
    return html("label", {}, title, menu);
  });
  document.getElementById("filters").replaceChildren(...menus);
  document.getElementById("figures").replaceChildren(...createFigures());
  document.getElementById("values").replaceChildren(...createValueTable());
}

if (cells.length) render();
