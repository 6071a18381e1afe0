"use strict";
const getElement = (id) => document.getElementById(id);
const getColor = (name) => `var(--${name})`;
const formatNumber = (value) => String(Number(value.toPrecision(3)));
const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(fraction < 0.1 ? 2 : 3))}%`;
const formatRoundedPercent = (fraction) => (fraction < 0.1 ? formatPercent(fraction) : `${Math.round(100 * fraction)}%`);

function appendSvgElement(parent, name, attributes, text = "") {
  const node = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function computeTicks({ low, high, log }) {
  const ticks = [];
  if (log) {
    const steps = high / low > 500 ? [1] : [1, 2, 5];
    for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++)
      ticks.push(...steps.map((step) => step * 10 ** power));
  } else {
    const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= 6);
    for (let count = Math.floor(low / step); count <= high / step + 1; count++) ticks.push(count * step);
  }
  return ticks.filter((tick) => tick >= low - 1e-12 && tick <= high + 1e-12);
}

function createScale({ low, high, log }, from, to) {
  const transform = log ? Math.log : (value) => value;
  return (value) => from + ((to - from) * (transform(value) - transform(low))) / (transform(high) - transform(low) || 1);
}

// Clears the chart `id`, draws `xAxis` and `yAxis`, and returns methods that draw on it.
function createChart(id, xAxis, yAxis) {
  const svg = getElement(id), legend = getElement(`${id}-legend`), legendNames = new Set();
  // One unit is one pixel, so that the text keeps its size at any width.
  const width = svg.clientWidth, [left, right, top, bottom] = [48, width - 14, 16, 208];
  const x = createScale(xAxis, left, right), y = createScale(yAxis, bottom, top);
  svg.replaceChildren();
  legend.replaceChildren();
  for (const tick of computeTicks(yAxis)) {
    appendSvgElement(svg, "line", { x1: left, x2: right, y1: y(tick), y2: y(tick), stroke: getColor("border") });
    appendSvgElement(svg, "text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, (yAxis.format ?? formatNumber)(tick));
  }
  const drawXLabel = (pixelX, text, offset) => appendSvgElement(svg, "text", { x: pixelX, y: bottom + offset, "text-anchor": "middle" }, text);
  if (xAxis.names) xAxis.names.forEach((name, index) => drawXLabel(x(index + 0.5), name, 17));
  else {
    let nextFreeX = 0; // a label that would overlap the previous one is omitted
    for (const tick of computeTicks(xAxis)) {
      const halfWidth = 3.6 * formatNumber(tick).length;
      if (x(tick) - halfWidth < nextFreeX) continue;
      drawXLabel(x(tick), formatNumber(tick), 17);
      nextFreeX = x(tick) + halfWidth + 6;
    }
  }
  drawXLabel((left + right) / 2, xAxis.title ?? "", 35);
  // A nested svg clips everything outside the axes.
  const plotArea = appendSvgElement(svg, "svg", { y: top - 6, width, height: bottom - top + 12, viewBox: `0 ${top - 6} ${width} ${bottom - top + 12}` });

  function addLegendEntry(name, color) {
    if (!name || legendNames.has(name)) return;
    legendNames.add(name);
    const entry = legend.appendChild(document.createElement("span"));
    entry.appendChild(document.createElement("i")).style.background = getColor(color);
    entry.append(name);
  }
  return {
    drawLine(xs, ys, color, name, isDashed = false) {
      const points = xs.map((value, index) => `${x(value)},${y(Array.isArray(ys) ? ys[index] : ys)}`).join(" ");
      appendSvgElement(plotArea, "polyline", { points, fill: "none", stroke: getColor(color), "stroke-width": 2.2, "stroke-dasharray": isDashed ? "5 4" : "none" });
      addLegendEntry(name, color);
    },
    drawPoint(xValue, value, color, name) {
      // A value outside the y range is clamped and drawn as a ring.
      const cy = Math.min(bottom, Math.max(top, y(value))), isClamped = Math.abs(cy - y(value)) > 0.5;
      appendSvgElement(plotArea, "circle", { cx: x(xValue), cy, r: 4, fill: getColor(isClamped ? "card" : color), stroke: getColor(isClamped ? color : "card"), "stroke-width": isClamped ? 2 : 1 });
      addLegendEntry(name, color);
    },
    drawBar(from, to, value, color, name, label) {
      appendSvgElement(plotArea, "rect", { x: x(from), width: Math.max(x(to) - x(from) - 1, 0.5), y: y(value), height: bottom - y(value), fill: getColor(color) });
      if (label) appendSvgElement(svg, "text", { x: x((from + to) / 2), y: y(value) - 4, "text-anchor": "middle" }, label);
      addLegendEntry(name, color);
    },
    drawCursor(xValue) {
      appendSvgElement(plotArea, "line", { x1: x(xValue), x2: x(xValue), y1: top, y2: bottom, stroke: getColor("text"), "stroke-dasharray": "2 3" });
    },
  };
}

// Each of `sliders` selects an index into its `values`. `draw` receives those indices and returns the panel's summary text.
function createPanel(name, sliders, draw) {
  const updatePanel = () => {
    const indices = sliders.map(({ id }) => getElement(id).valueAsNumber);
    sliders.forEach(({ id, values }, sliderIndex) => {
      getElement(`${id}-value`).value = values[indices[sliderIndex]];
      getElement(id).setAttribute("aria-valuetext", values[indices[sliderIndex]]);
    });
    getElement(`${name}-reading`).textContent = draw(...indices);
  };
  for (const { id, values, initialValue } of sliders) {
    const distances = values.map((value) => Math.abs(value - initialValue));
    getElement(id).max = values.length - 1;
    getElement(id).value = distances.indexOf(Math.min(...distances));
    getElement(id).addEventListener("input", updatePanel);
  }
  drawWhenShown(updatePanel);
}

// Calls `draw` now, on resize, and on back navigation, after which the browser may have restored the sliders.
function drawWhenShown(draw) {
  draw();
  addEventListener("resize", draw);
  addEventListener("pageshow", () => setTimeout(draw));
}
