// What the marks show: the running estimates, the conclusion, and the headline that follows from it.
const MIN_TOP_MARKS = 20; // for a conclusion, unless the sample has fewer questions from the top ranks
const formatWholePercent = (fraction) => `${Math.round(100 * fraction)}%`;
const ADVICE = {
  many: "Do not take the top ranks as negatives without denoising.",
  some: "Mine with denoising.",
  few: "The top ranks need little denoising.",
  unproven: "The interval is too wide to call hard negatives safe, so mine with denoising.",
};

// Returns the fraction of "yes" among the marks of the top ranks, or of the others, with its 95% Wilson interval.
function estimateRate(isTop) {
  const marks = getQuestionMarks().filter((mark, row) => mark && sheet.is_top_ranked[row] === isTop);
  const count = marks.length, yesCount = marks.filter((mark) => mark === "yes").length;
  const z = 1.96, center = (yesCount + z ** 2 / 2) / (count + z ** 2);
  const halfWidth = (z * Math.sqrt((yesCount * (count - yesCount)) / (count || 1) + z ** 2 / 4)) / (count + z ** 2);
  return { count, rate: yesCount / count, low: Math.max(0, center - halfWidth), high: Math.min(1, center + halfWidth) };
}

const describeRate = ({ count, rate, low, high }) =>
  `${formatWholePercent(rate)} are false negatives (95% interval: ${formatWholePercent(low)} to ${formatWholePercent(high)}), by ${count} of your marks.`;

function renderEstimate(group, title, estimate) {
  const { count, low, high } = estimate;
  getElement(`review-${group}`).textContent = `${title}: ${count ? describeRate(estimate) : "no marks yet, so anything from 0% to 100% may be false negatives."}`;
  Object.assign(getElement(`review-${group}-bar`).style, { left: `${100 * low}%`, width: `${100 * (high - low)}%` });
}

// Returns the level by the rule of `Findings.level`, or null if there are too few marks. Before the end of the review,
// the whole interval must lie within one level, so that the headline does not fluctuate.
function classifyRate({ count, rate, low, high }, isFinished) {
  const { some, many } = sheet.thresholds;
  if (!count || count < Math.min(MIN_TOP_MARKS, sheet.is_top_ranked.filter(Boolean).length)) return null;
  if (!isFinished && low < many && high >= some) return null;
  return rate >= many ? "many" : high < some ? "few" : rate > 0 ? "some" : "unproven";
}

// Compares the marks with the full labels or the calibration, if the audit had either.
function compareWithAudit(level, { low, high }) {
  const hasFullLabels = sheet.true_rate !== null, rate = sheet.true_rate ?? sheet.calibrated_rate;
  if (rate === null) return { replacesHeadline: true, comparison: "" };
  const source = `${formatRoundedPercent(rate)} from the ${hasFullLabels ? "full labels" : "calibration"}`;
  if (level === sheet.level || (low - 1e-9 <= rate && rate <= high + 1e-9)) return { isConsistent: true, comparison: `That is consistent with the ${source}.` };
  if (hasFullLabels) return { comparison: `That contradicts the ${source}, which the headline follows. Check those labels before you rely on them.` };
  const hasNewMarks = enteredMarks.some((mark, row) => mark && mark !== sheet.initial_marks[row]);
  if (hasNewMarks) return { replacesHeadline: true, comparison: `That contradicts the ${source}.` };
  return { isConsistent: true, comparison: `The ${source} also uses the marks at other ranks.` };
}

function renderConclusion() {
  const top = estimateRate(true), marks = getQuestionMarks();
  renderEstimate("top", `The model's top ${sheet.top_rank_count}`, top);
  renderEstimate("deeper", "The wider sample", estimateRate(false));

  const isFinished = currentIndex === questionCount || Boolean(marks.at(-1)), level = classifyRate(top, isFinished);
  const { replacesHeadline = false, isConsistent, comparison } = level ? compareWithAudit(level, top) : {};
  const headlines = { ...sheet.headlines, unproven: "Your marks show no false negatives, but cannot rule them out" };
  const explanation = `Of the model's top ${sheet.top_rank_count} unlabeled documents, ${describeRate(top)} ${comparison}`.trim();
  // Marks that are consistent with a stronger estimate do not state a different level.
  const shownLevel = isConsistent ? sheet.level : level;
  const [title, text, advice] = level
    ? [headlines[shownLevel], explanation, `${ADVICE[shownLevel]} Save ${sheet.file_name}, and train with it as shown below.`]
    : ["Too few marks for a conclusion", `Only ${top.count} of your marks ${top.count === 1 ? "is" : "are"} on the model's top ${sheet.top_rank_count}.`, "Choose “First unmarked” to continue."];
  Object.assign(getElement("review-conclusion"), { hidden: !level && !isFinished, className: `conclusion ${shownLevel ?? ""}` });
  for (const [name, content] of Object.entries({ title, text, advice })) setText(`conclusion-${name}`, content);

  const header = document.querySelector("header"), question = getElement("review-question");
  const previousTop = question.getBoundingClientRect().top;
  header.className = replacesHeadline ? level : sheet.level;
  header.querySelector("h1").textContent = replacesHeadline ? headlines[level] : sheet.headlines[sheet.level];
  getElement("marked-explanation").textContent = replacesHeadline ? `${explanation} ${ADVICE[level]}` : "";
  getElement("marked-finding").hidden = !replacesHeadline;
  getElement("initial-finding").hidden = replacesHeadline;
  // The header's height may have changed, and the buttons must stay under the pointer.
  if (scrollY > 0) scrollBy(0, question.getBoundingClientRect().top - previousTop);
}

// Leaves an unchanged text alone, which keeps its scroll position and does not repeat it to a screen reader.
function setText(id, text) {
  if (getElement(id).textContent !== text) Object.assign(getElement(id), { textContent: text, scrollTop: 0 });
}
