// Draws plots as standalone SVG. Styles are attributes, and strings are never parsed as markup.

// The colorblind-safe Okabe-Ito palette. Each color also has its own marker.
const COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b3a800"];
const MARKERS = ["M-3.5 -3.5h7v7h-7z", "M0 -4.5l4.5 8h-9z", "M0 -4.5l4.5 4.5l-4.5 4.5l-4.5 -4.5z", "M0 4.5l4.5 -8h-9z",
  "M-4.5 -1.5h3v-3h3v3h3v3h-3v3h-3v-3h-3z", "M4.5 0l-8 4.5v-9z", "M-4.5 0l8 4.5v-9z"];
const CIRCLE_MARKER = "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0 -6 0";
const TEXT_COLOR = "#1c2128";

function populateElement(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) => populateElement(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const drawLabel = (x, y, anchor, text, attributes = {}) => svg("text", { x, y, "text-anchor": anchor, ...attributes }, text);
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const truncate = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength - 1)}…` : text);

function formatSize(bytes) {
  const step = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return `${formatNumber(bytes / 1024 ** step)} ${["B", "KiB", "MiB", "GiB", "TiB"][step]}`;
}

function formatDuration(microseconds) {
  const step = Math.max(0, Math.min(3, Math.floor(Math.log10(microseconds) / 3) + 1));
  return `${formatNumber(microseconds / 1000 ** (step - 1))} ${["ns", "µs", "ms", "s"][step]}`;
}

// Keeps at most `maxCount` items, evenly spaced.
function subsample(items, maxCount) {
  const step = Math.ceil(items.length / maxCount);
  return items.filter((_, index) => index % step === 0);
}

// An axis is logarithmic if it has `base`, categorical if it has `names`, and otherwise linear from 0.
function createScale(axis, values, from, to) {
  const interpolate = (fraction) => from + fraction * (to - from);
  if (axis.names) {
    const toPixel = (index) => interpolate((index + 0.5) / axis.names.length);
    return { toPixel, ticks: subsample(axis.names.map((name, index) => [index, truncate(name, 16)]), 6) };
  }
  const format = axis.format ?? formatNumber;
  const maxValue = values.reduce((a, b) => Math.max(a, b));
  if (!axis.base) {
    const unit = 10 ** Math.floor(Math.log10(maxValue || 1));
    const step = unit * [0.2, 0.5, 1, 2].find((step) => maxValue / (step * unit) <= 6);
    const ticks = Array.from({ length: Math.ceil(maxValue / step) + 1 }, (_, index) => index * step);
    return { toPixel: (value) => interpolate(value / (ticks.at(-1) || 1)), ticks: ticks.map((tick) => [tick, format(tick)]) };
  }
  const log = (value) => Math.log(value) / Math.log(axis.base);
  const low = log(values.reduce((a, b) => Math.min(a, b))) - 0.1;
  const high = log(maxValue) + 0.1;
  const multiples = axis.base === 2 || high - low > 3 ? [1] : high - low > 1 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power++) ticks.push(...multiples.map((multiple) => multiple * axis.base ** power));
  const visibleTicks = ticks.filter((tick) => log(tick) >= low && log(tick) <= high);
  return {
    toPixel: (value) => interpolate((log(value) - low) / (high - low)),
    ticks: subsample(visibleTicks.length ? visibleTicks : [maxValue], 8).map((tick) => [tick, format(tick)]),
  };
}

function createCanvas(width, height, title, subtitle, ...children) {
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, fill: TEXT_COLOR,
    "font-family": "system-ui, sans-serif", "font-size": 12 },
    svg("rect", { width, height, fill: "#fff" }),
    drawLabel(0, 16, "start", title, { "font-size": 15, "font-weight": 600 }),
    drawLabel(0, 33, "start", truncate(subtitle, width / 6), { fill: "#57606a" }), ...children);
}

const drawMarker = (style, x, y, ...children) =>
  svg("path", { d: style.marker, fill: style.color, transform: `translate(${x} ${y})` }, ...children);

function drawLegend(entries, top, columns) {
  return entries.flatMap(({ name, style }, index) => {
    const [x, y] = [20 + (index % columns) * 270, top + Math.floor(index / columns) * 17];
    return [drawMarker(style, x, y - 4), drawLabel(x + 10, y, "start", truncate(name, 42))];
  });
}

// Each series is { name, style, points: [{ x, y, low, high, tooltip }] }.
function drawPlot({ title, subtitle, x, y, series, isConnected = true }) {
  const [left, right, top, bottom] = [70, 535, 46, 300];
  const points = series.flatMap((entry) => entry.points);
  const backToFront = [...series].reverse();
  const xScale = createScale(x, points.map((point) => point.x), left, right);
  const yScale = createScale(y, points.flatMap((point) => [point.y, point.low || point.y, point.high || point.y]), bottom, top);
  const formatPoints = (points, getY) => points.map((point) => `${xScale.toPixel(point.x).toFixed(1)},${yScale.toPixel(getY(point)).toFixed(1)}`).join(" ");
  const drawGridLine = (x1, y1, x2, y2) => svg("line", { x1, y1, x2, y2, stroke: "#e4e8ec" });
  const drawCurve = ({ style, points }) => [
    svg("polygon", { fill: style.color, opacity: 0.18,
      points: `${formatPoints(points, (point) => point.high || point.y)} ${formatPoints([...points].reverse(), (point) => point.low || point.y)}` }),
    svg("polyline", { points: formatPoints(points, (point) => point.y), fill: "none", stroke: style.color, "stroke-width": 1.7,
      "stroke-dasharray": style.dashes ?? "none" }),
  ];
  return createCanvas(560, 358 + 17 * Math.ceil(series.length / 2), title, subtitle,
    xScale.ticks.flatMap(([tick, text]) => [drawGridLine(xScale.toPixel(tick), top, xScale.toPixel(tick), bottom), drawLabel(xScale.toPixel(tick), bottom + 16, "middle", text)]),
    yScale.ticks.flatMap(([tick, text]) => [drawGridLine(left, yScale.toPixel(tick), right, yScale.toPixel(tick)), drawLabel(left - 6, yScale.toPixel(tick) + 4, "end", text)]),
    drawLabel((left + right) / 2, bottom + 35, "middle", x.title),
    drawLabel(-(top + bottom) / 2, 11, "middle", y.title, { transform: "rotate(-90)" }),
    isConnected ? backToFront.flatMap(drawCurve) : [],
    backToFront.flatMap(({ style, points }) => points.map((point) => drawMarker(style, xScale.toPixel(point.x), yScale.toPixel(point.y), svg("title", {}, point.tooltip)))),
    drawLegend(series, 360, 2));
}

// Each tile is { row, column, style, text, tooltip }.
function drawTiles({ title, subtitle, rows, columns, cells, entries }) {
  const [left, top, height] = [120, 46, rows.length > 24 ? 12 : 26];
  const width = Math.min(90, 1000 / columns.length);
  const bottom = top + rows.length * height;
  const drawTile = ({ row, column, style, text, tooltip }) => {
    const [x, y] = [left + column * width, top + row * height];
    return svg("g", {}, svg("title", {}, tooltip),
      svg("rect", { x, y, width: Math.max(width - 1, 0.5), height: height - 1, fill: style.color, opacity: style.color === TEXT_COLOR ? 0.12 : 0.35 }),
      width >= 12 ? drawMarker(style, x + 7, y + height / 2) : [],
      width >= 44 ? drawLabel(x + width / 2 + 5, y + height / 2 + 4, "middle", text) : []);
  };
  return createCanvas(1140, bottom + 40 + 17 * Math.ceil(entries.length / 4), title, subtitle, cells.map(drawTile),
    rows.map((name, row) => drawLabel(left - 8, top + (row + 0.5) * height + 4, "end", name)),
    subsample(columns.map((name, column) => drawLabel(left + (column + 0.5) * width, bottom + 15, "middle", name)), 16),
    drawLegend(entries, bottom + 42, 4));
}

function createFigure(name, drawing, caption, attributes = {}) {
  const saveButton = html("button", { type: "button" }, "Save as SVG");
  saveButton.onclick = () => {
    const file = new Blob([new XMLSerializer().serializeToString(drawing)], { type: "image/svg+xml" });
    html("a", { href: URL.createObjectURL(file), download: `${name}.svg` }).click();
  };
  return html("figure", { id: name, ...attributes }, drawing, html("figcaption", {}, saveButton, caption));
}
