const { gradient, depth, debias, staleness, gaps } = JSON.parse(getElement("panel-data").textContent);
const createLogAxis = (values, title) => ({ low: values[0], high: values.at(-1), log: true, title });
const createFractionAxis = (high = 1) => ({ low: 0, high, format: formatPercent });
const referenceRates = depth.true ?? depth.estimated;

createPanel("gradient", [{ id: "temperature", values: gradient.temperatures, initialValue: 0.05 }], (selected) => {
  const { temperatures, count, weights } = gradient;
  const fractionChart = createChart("gradient-fraction", createLogAxis(temperatures, "temperature τ"), createFractionAxis());
  fractionChart.drawCursor(temperatures[selected]);
  fractionChart.drawLine(temperatures, gradient.count_fraction, "gray", "fraction by count", true);
  for (const [series, color, name] of [["raw", "amber", `raw top ${count}`], ["suspects", "red", "suspects among them"], ["denoised", "blue", "denoised"]]) {
    fractionChart.drawLine(temperatures, gradient[series], color, name, series === "suspects");
    fractionChart.drawPoint(temperatures[selected], gradient[series][selected], color);
  }
  const xAxis = { low: 0.5, high: weights[selected].length + 0.5, title: "negative, hardest first" };
  const bars = createChart("gradient-weights", xAxis, createFractionAxis(Math.max(0.05, 1.1 * Math.max(...weights[selected]))));
  weights[selected].forEach((weight, index) =>
    bars.drawBar(index + 0.5, index + 1.5, weight, ...(index < count ? ["amber", "mined"] : ["gray", "the batch's hardest"])));
  return `At τ = ${temperatures[selected]}, the raw top ${count} are ${formatRoundedPercent(gradient.count_fraction)} of the negatives and take ${formatRoundedPercent(gradient.raw[selected])} of their gradient; ` +
    `${formatRoundedPercent(gradient.suspects[selected])} of it falls on suspected false negatives. Denoised negatives take ${formatRoundedPercent(gradient.denoised[selected])}.`;
});

const depths = depth.estimated.by_depth.map((_, index) => index + 1);
createPanel("depth", [{ id: "mining-depth", values: depths, initialValue: gradient.count }], (selected) => {
  const series = [[depth.estimated, "red", "estimated"], [depth.true, "text", "true"]].filter(([rates]) => rates);
  const maxRate = Math.max(...series.flatMap(([rates]) => [...rates.by_depth, rates.mined]));
  const yAxis = createFractionAxis(Math.min(1, Math.max(0.1, 1.2 * maxRate)));
  const lines = createChart("depth-rate", createLogAxis(depths, "mining depth"), yAxis);
  const names = [`top ${selected + 1}`, "random", ...(depth.true ? ["denoised"] : [])];
  const bars = createChart("depth-bars", { low: 0, high: names.length, names }, yAxis);
  lines.drawCursor(selected + 1);
  lines.drawLine(depths, referenceRates.random, "gray", "a random document", true);
  series.forEach(([rates, color, name], index) => {
    lines.drawLine(depths, rates.by_depth, color, name);
    lines.drawPoint(selected + 1, rates.by_depth[selected], color);
    const width = 0.6 / series.length, from = 0.2 + index * width;
    // The denoised negatives hold no suspects by construction, so only their true rate is informative.
    [rates.by_depth[selected], rates.random, ...(rates === depth.true ? [rates.mined] : [])].forEach((rate, group) =>
      bars.drawBar(group + from, group + from + width, rate, color, name, formatRoundedPercent(rate)));
  });
  return `Of the top ${selected + 1}, an estimated ${formatRoundedPercent(depth.estimated.by_depth[selected])} are false negatives` +
    (depth.true ? `; the true rate is ${formatRoundedPercent(depth.true.by_depth[selected])}` : "") + `. Among random documents it is ${formatPercent(referenceRates.random)}.`;
});

if (debias.estimates.length) {
  const { priors, temperatures } = debias;
  const sliders = [{ id: "prior", values: priors, initialValue: referenceRates.random }, { id: "debias-temperature", values: temperatures, initialValue: 0.05 }];
  createPanel("debias", sliders, (selected, temperatureIndex) => {
    const { biased, target, debiased, floored } = debias.estimates[temperatureIndex];
    const targetName = depth.true ? "true negatives only" : "without the suspects", margin = Math.max(0.03, Math.abs(biased - target));
    const xAxis = createLogAxis(priors, "assumed prior τ⁺");
    const lines = createChart("debias-estimates", xAxis, { low: Math.min(target, biased) - margin, high: Math.max(target, biased) + margin / 2 });
    lines.drawCursor(priors[selected]);
    lines.drawLine(priors, biased, "red", "biased");
    lines.drawLine(priors, target, "green", targetName, true);
    lines.drawLine(priors, debiased, "blue", "debiased");
    lines.drawPoint(priors[selected], debiased[selected], "blue");
    const floor = createChart("debias-floor", xAxis, createFractionAxis());
    floor.drawCursor(priors[selected]);
    floor.drawLine(priors, floored, "blue", "rows without a gradient");
    floor.drawPoint(priors[selected], floored[selected], "blue");
    return `Biased: ${biased.toFixed(3)}. Debiased at τ⁺ = ${priors[selected]}: ${debiased[selected].toFixed(3)}, with ${formatRoundedPercent(floored[selected])} of the rows at the floor. ` +
      `The target (${targetName}) is ${target.toFixed(3)}, and the ${depth.true ? "true" : "estimated"} τ⁺ is ${formatNumber(referenceRates.random)}.`;
  });
}

if (staleness) {
  createPanel("staleness", [{ id: "staleness-weight", values: staleness.weights, initialValue: 10 }], (selected) => {
    const { intervals, mining } = staleness, weight = staleness.weights[selected], knee = staleness.knees[selected];
    const decay = createChart("staleness-overlap", { low: 0, high: intervals.at(-1), title: "steps since the last mining" }, createFractionAxis());
    decay.drawCursor(intervals[knee]);
    decay.drawLine([0, ...intervals], [1, ...staleness.overlaps], "gray", "interpolated", true);
    for (const [age, overlap, isProbe] of staleness.points) decay.drawPoint(age, overlap, ...(isProbe ? ["amber", "probe"] : ["blue", "refresh"]));
    const stalenessCosts = staleness.staleness.map((value) => weight * value), total = stalenessCosts.map((value, index) => value + mining[index]);
    const costs = createChart("staleness-cost", createLogAxis(intervals, "steps between refreshes"), { low: 0, high: 3 * total[knee] || 1 });
    costs.drawCursor(intervals[knee]);
    costs.drawLine(intervals, mining, "amber", "mining");
    costs.drawLine(intervals, stalenessCosts, "red", "weight × staleness");
    costs.drawLine(intervals, total, "blue", "total");
    costs.drawPoint(intervals[knee], total[knee], "blue");
    return `At weight ${weight} the cheapest interval is ${intervals[knee]} ${intervals[knee] === 1 ? "step" : "steps"}, by when the overlap is about ${formatRoundedPercent(staleness.overlaps[knee])}.` +
      (knee === intervals.length - 1 ? " That is the longest interval in the logs; a longer one may be cheaper still." : "");
  });
}

if (gaps.fractions) drawWhenShown(() => {
  const { start, bin_width: binWidth, fractions } = gaps;
  const xAxis = { low: start, high: start + binWidth * fractions.length, title: "s(positive) − s(best non-positive)" };
  const bars = createChart("gap-histogram", xAxis, createFractionAxis(1.1 * Math.max(...fractions)));
  fractions.forEach((fraction, index) => {
    const from = start + index * binWidth;
    bars.drawBar(from, from + binWidth, fraction, ...(from + binWidth / 2 < 0 ? ["red", "another document leads"] : ["blue", "a positive leads"]));
  });
});
