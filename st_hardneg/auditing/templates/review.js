// The review's controls. A question can be marked only while it is displayed.
const MIN_VISIBLE_PIXELS = 28; // of the document's box: one line
const DOUBLE_TAP_MILLISECONDS = 300;
const reviewSection = getElement("review");
let questions = null, lastTapTime = -Infinity;

function renderReview() {
  if (!questions) return;
  const marks = getQuestionMarks(), count = marks.filter(Boolean).length, isAtEnd = currentIndex === questionCount;
  setText("review-progress", `${isAtEnd ? "Finished" : `Question ${currentIndex + 1} of ${questionCount}`}; ${count} marked`);
  for (const button of document.querySelectorAll("[data-mark]")) {
    button.disabled = isAtEnd;
    if (button.dataset.mark) button.setAttribute("aria-pressed", marks[currentIndex] === button.dataset.mark);
  }
  getElement("review-back").disabled = currentIndex === 0;
  getElement("review-first-unmarked").disabled = [-1, currentIndex].includes(marks.indexOf(""));
  getElement("review-clear").disabled = !enteredMarks[currentIndex];
  getElement("review-restart").disabled = currentIndex === 0 && !enteredMarks.some(Boolean);
  getElement("review-save").disabled = !sheet.rows.some((_, row) => getMark(row));
  getElement("review-question").hidden = isAtEnd;
  for (const [name, text] of Object.entries(questions[currentIndex] ?? {})) setText(`review-${name}`, text);
  renderConclusion();
}

// Returns whether the start of the document, or the conclusion after the last question, is in the viewport.
function isQuestionVisible() {
  const { top } = getElement(currentIndex === questionCount ? "review-answers" : "review-document").getBoundingClientRect();
  return top > -8 && top + MIN_VISIBLE_PIXELS <= innerHeight;
}

const getScrollTarget = () => (currentIndex === questionCount ? reviewSection : getElement("review-question"));

// Runs `update`, which may change the marks and `currentIndex`, and displays the resulting question.
function applyUpdate(update) {
  updateMarks(update);
  getElement("review-confirmation").hidden = true;
  renderReview();
  if (!isQuestionVisible() || getScrollTarget().getBoundingClientRect().top < -24) getScrollTarget().scrollIntoView();
}

function isRepeatedClick(event) {
  if (event.pointerType !== "touch") return event.detail > 1;
  const interval = event.timeStamp - lastTapTime; // not every browser counts taps in `detail`
  lastTapTime = event.timeStamp;
  return interval < DOUBLE_TAP_MILLISECONDS;
}

function addAction(button, action) {
  button.addEventListener("click", (event) => {
    if (isRepeatedClick(event)) return;
    // After a pointer click, Space scrolls the page instead of pressing the button again.
    if (event.detail) reviewSection.focus({ preventScroll: true });
    // With a pointer, the user may have scrolled down to the buttons after reading the start of the document.
    const isSeen = event.detail ? getElement("review-document").getBoundingClientRect().bottom > 0 : isQuestionVisible();
    if (button.dataset.mark && !isSeen) getScrollTarget().scrollIntoView();
    else action();
  });
}

function confirmRestart() {
  const count = enteredMarks.filter(Boolean).length;
  if (!count) return applyUpdate(() => (currentIndex = 0));
  setText("review-confirmation-text", `Erase the ${count === 1 ? "mark" : `${count} marks`} that you entered?`);
  getElement("review-confirmation").hidden = false;
  getElement("review-keep").focus();
}

function handleKeyDown(event) {
  if (event.target.matches("#review button") && [" ", "Enter"].includes(event.key)) {
    const { top, bottom } = event.target.getBoundingClientRect();
    if (bottom < 0 || top > innerHeight) reviewSection.focus({ preventScroll: true }); // the button has scrolled away
    if (event.key === "Enter" && (event.repeat || document.activeElement !== event.target)) event.preventDefault();
  } else if (isQuestionVisible() && !(event.repeat || event.ctrlKey || event.metaKey || event.altKey)) {
    [...document.querySelectorAll("[data-key]")].find((button) => button.dataset.key === event.key.toLowerCase())?.click();
  }
}

for (const button of document.querySelectorAll("[data-mark]")) {
  addAction(button, () => applyUpdate(() => {
    enteredMarks[currentIndex] = button.dataset.mark || enteredMarks[currentIndex]; // Skip keeps an existing mark
    currentIndex++;
  }));
}
const actions = {
  "back": () => applyUpdate(() => currentIndex--),
  "first-unmarked": () => applyUpdate(() => (currentIndex = [...getQuestionMarks(), ""].indexOf(""))),
  "clear": () => applyUpdate(() => (enteredMarks[currentIndex] = "")),
  "restart": confirmRestart,
  "keep": () => (getElement("review-confirmation").hidden = true),
  "erase": () => applyUpdate(() => {
    enteredMarks.fill("");
    currentIndex = 0;
  }),
  "save": saveSheet,
};
for (const [name, action] of Object.entries(actions)) addAction(getElement(`review-${name}`), action);
// In a notebook's iframe, following a link would load the notebook.
for (const link of document.querySelectorAll('a[href="#review"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    reviewSection.scrollIntoView();
    if (getElement("review-answers").getBoundingClientRect().bottom > innerHeight) getScrollTarget().scrollIntoView();
    reviewSection.focus({ preventScroll: true });
  });
}
addEventListener("keydown", handleKeyDown);
// The page may be open in another tab, or return from the back-forward cache. Each tab keeps its own question.
for (const type of ["storage", "pageshow"]) {
  addEventListener(type, () => {
    loadMarks();
    renderReview();
  });
}

currentIndex = loadMarks() ?? [...getQuestionMarks(), ""].indexOf("");
// All texts are decoded first, so that the display never lags behind `currentIndex`.
Promise.all(sheet.rows.slice(0, questionCount).map(decodeTexts)).then((texts) => {
  questions = texts;
  renderReview();
});
