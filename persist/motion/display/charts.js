// Draws the event images, the score map and the history. The charts' coordinates are CSS pixels.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MARGIN = { left: 62, right: 16, top: 8, bottom: 38 };
const PIXELS_PER_X_TICK = 70;
const PIXELS_PER_Y_TICK = 36;
const TICK_LENGTH = 5;
const MIN_PIXELS_PER_POINT = 6; // in a denser history, only the points that have no neighbour are marked
// Colours at levels 0, 128 and 255.
const EVENT_COLOURS = [[20, 90, 200], [255, 255, 255], [0, 0, 0]];
const SCORE_COLOURS = [[30, 20, 80], [30, 145, 140], [255, 235, 60]];

function createPalette(colours) {
  const bytes = new Uint8ClampedArray(256 * 4).fill(255);
  for (let level = 0; level < 256; level++) {
    const [from, to] = colours.slice(level >> 7);
    from.forEach((start, channel) => {
      bytes[4 * level + channel] = start + ((to[channel] - start) * (level & 127)) / 127;
    });
  }
  return new Uint32Array(bytes.buffer);
}

/** Clears the canvas if `image` is absent. */
export function drawImage(canvas, image, colours = EVENT_COLOURS) {
  canvas.width = image?.width ?? 0;
  canvas.height = image?.height ?? 0;
  if (!image) return;
  const imageData = new ImageData(image.width, image.height);
  const pixels = new Uint32Array(imageData.data.buffer);
  const levels = atob(image.levels);
  const palette = createPalette(colours);
  for (let index = 0; index < pixels.length; index++) pixels[index] = palette[levels.charCodeAt(index)];
  canvas.getContext("2d").putImageData(imageData, 0, 0);
}

function appendShape(parent, tagName, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS(SVG_NAMESPACE, tagName));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

function getPlotArea(svg) {
  const right = svg.clientWidth - MARGIN.right;
  const bottom = svg.clientHeight - MARGIN.bottom;
  const { left, top } = MARGIN;
  return { left, top, right, bottom, width: right - left, height: bottom - top };
}

/** Returns about `count` values in [low, high], at a step of 1, 2 or 5 times a power of ten. */
function computeTicks(low, high, count) {
  if (low === high) return [low];
  const minStep = (high - low) / Math.max(count, 3);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= minStep) ?? 10);
  const firstIndex = Math.ceil(low / step);
  const length = Math.floor(high / step) - firstIndex + 1;
  return Array.from({ length }, (_, index) => (firstIndex + index) * step);
}

function createLinearAxis(label, low, high, start, end) {
  return { label, low, high, toPixel: (value) => start + ((value - low) / (high - low)) * (end - start) };
}

/** `values` are the centres of cells of equal size. They increase, but their steps may differ. */
function createCellAxis({ label, values }, start, end) {
  function toPixel(value) {
    const index = Math.max(values.findLastIndex((centre) => centre <= value), 0);
    const fraction = index + 1 < values.length ? (value - values[index]) / (values[index + 1] - values[index]) : 0;
    return start + ((index + fraction + 0.5) / values.length) * (end - start);
  }
  return { label, low: values[0], high: values.at(-1), toPixel };
}

/** An axis with an empty label is omitted. */
function drawAxes(svg, area, xAxis, yAxis) {
  const formatTick = (value) => String(Number(value.toPrecision(10)));
  const xGroup = appendShape(svg, "g", { class: "x-axis", "text-anchor": "middle" });
  for (const value of computeTicks(xAxis.low, xAxis.high, area.width / PIXELS_PER_X_TICK)) {
    const x = xAxis.toPixel(value);
    appendShape(xGroup, "path", { class: "tick", d: `M${x} ${area.bottom}v${TICK_LENGTH}` });
    appendShape(xGroup, "text", { x, y: area.bottom + 18 }, formatTick(value));
  }
  appendShape(xGroup, "text", { x: area.left + area.width / 2, y: area.bottom + 34 }, xAxis.label);
  if (!yAxis.label) return;
  const yGroup = appendShape(svg, "g", { class: "y-axis", "text-anchor": "end" });
  for (const value of computeTicks(yAxis.low, yAxis.high, area.height / PIXELS_PER_Y_TICK)) {
    const y = yAxis.toPixel(value);
    appendShape(yGroup, "path", { class: "tick", d: `M${area.left} ${y}h${-TICK_LENGTH}` });
    appendShape(yGroup, "text", { x: area.left - 8, y, "dominant-baseline": "central" }, formatTick(value));
  }
  const transform = `translate(11 ${area.top + area.height / 2}) rotate(-90)`;
  appendShape(yGroup, "text", { transform, "text-anchor": "middle" }, yAxis.label);
}

/** The y axis points down, as in the images. `svg` lies over `canvas`. */
export function drawScoreMap(canvas, svg, scoreMap) {
  svg.replaceChildren();
  drawImage(canvas, scoreMap?.image, SCORE_COLOURS);
  if (!scoreMap) return;
  const area = getPlotArea(svg);
  for (const name of ["left", "top", "width", "height"]) canvas.style[name] = `${area[name]}px`;
  const xAxis = createCellAxis(scoreMap.x, area.left, area.right);
  const yAxis = createCellAxis(scoreMap.y, area.top, area.bottom);
  drawAxes(svg, area, xAxis, yAxis);
  if (scoreMap.winner) {
    const [x, y] = scoreMap.winner;
    appendShape(svg, "circle", { class: "winner", cx: xAxis.toPixel(x), cy: yAxis.toPixel(y), r: 8 });
  }
}

/** Returns the range of `values` with a margin, and never an empty one. */
function computePaddedRange(values) {
  const low = Math.min(...values);
  const high = Math.max(...values);
  const padding = (high - low) * 0.05 || Math.abs(high) || 1;
  return [low - padding, high + padding];
}

/** Returns the runs of consecutive points that have an estimate. */
function splitIntoRuns(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.estimate) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

function drawSeries(group, runs, axisIndex, xAxis, yAxis, marksEveryPoint) {
  const toCoordinates = (point, offset = 0) =>
    `${xAxis.toPixel(point.time)} ${yAxis.toPixel(point.estimate[axisIndex] + offset)}`;
  const traceLine = (run) => `M${run.map((point) => toCoordinates(point)).join("L")}`;
  function traceBand(run) {
    const upper = run.map((point) => toCoordinates(point, point.uncertainty));
    const lower = run.map((point) => toCoordinates(point, -point.uncertainty));
    return `M${[...upper, ...lower.reverse()].join("L")}Z`;
  }
  const markedPoints = runs.filter((run) => marksEveryPoint || run.length === 1).flat();
  appendShape(group, "path", { class: "band", d: runs.map(traceBand).join("") });
  appendShape(group, "path", { class: "line", d: runs.map(traceLine).join("") });
  appendShape(group, "path", { class: "points", d: markedPoints.map((point) => `M${toCoordinates(point)}h0`).join("") });
}

export function drawHistory(svg, history, axisNames, unit) {
  svg.replaceChildren();
  const toPoint = ([time, estimate, uncertainty]) => ({ time, estimate, uncertainty });
  const fullPoints = history.full.map(toPoint);
  const partialPoint = history.partial && toPoint(history.partial);
  const points = partialPoint ? [...fullPoints, partialPoint] : fullPoints;
  if (!points.length) return;

  const area = getPlotArea(svg);
  const bounds = points.flatMap(({ estimate, uncertainty }) =>
    (estimate ?? []).flatMap((value) => [value - uncertainty, value + uncertainty]));
  const timeRange = computePaddedRange(points.map((point) => point.time));
  const xAxis = createLinearAxis("stream time (s)", ...timeRange, area.left, area.right);
  const yAxis = createLinearAxis(unit, ...computePaddedRange([0, ...bounds]), area.bottom, area.top);
  for (const y of [yAxis.toPixel(0), area.bottom]) {
    appendShape(svg, "path", { class: "grid-line", d: `M${area.left} ${y}H${area.right}` });
  }
  drawAxes(svg, area, xAxis, yAxis);

  const nullTicks = points.filter((point) => !point.estimate)
    .map((point) => `M${xAxis.toPixel(point.time)} ${area.bottom}v-10`);
  appendShape(svg, "path", { class: "no-estimate", d: nullTicks.join("") });
  const runs = splitIntoRuns(fullPoints);
  const marksEveryPoint = area.width / points.length >= MIN_PIXELS_PER_POINT;
  axisNames.forEach((_, axisIndex) => {
    const group = appendShape(svg, "g", { class: `series-${axisIndex}` });
    drawSeries(group, runs, axisIndex, xAxis, yAxis, marksEveryPoint);
    if (partialPoint?.estimate) {
      const cx = xAxis.toPixel(partialPoint.time);
      const cy = yAxis.toPixel(partialPoint.estimate[axisIndex]);
      appendShape(group, "circle", { class: "partial-point", cx, cy, r: 3.5 });
    }
  });
}
