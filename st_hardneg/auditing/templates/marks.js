"use strict";
// The marks: their storage in the browser, and their export as a review sheet.
const sheet = JSON.parse(getElement("sheet").textContent), questionCount = sheet.question_count;
const storageKey = `st-hardneg-review-${sheet.id}`;
let enteredMarks = Array(questionCount).fill(""), currentIndex = 0, hasStorage = true;

// A mark entered on this page overrides the one from the sheet that calibrated the audit.
const getMark = (row) => enteredMarks[row] || sheet.initial_marks[row];
const getQuestionMarks = () => enteredMarks.map((_, row) => getMark(row));

// A notebook's iframe and some private windows have no localStorage, and it may be full.
function accessStorage(callback) {
  try {
    if (hasStorage) return callback(localStorage);
  } catch {
    hasStorage = false;
    getElement("review-storage").textContent = "The marks cannot be stored here, so save them before you leave the page.";
  }
}

// Loads the stored marks, and returns the stored index. Its key is `place`, as in the pages of earlier releases.
function loadMarks() {
  let stored;
  try {
    stored = JSON.parse(accessStorage((storage) => storage.getItem(storageKey)));
  } catch {
    return undefined;
  }
  if (!Array.isArray(stored?.marks)) return undefined;
  enteredMarks = enteredMarks.map((_, row) => (["yes", "no"].includes(stored.marks[row]) ? stored.marks[row] : ""));
  return Number.isInteger(stored.place) ? Math.max(0, Math.min(stored.place, questionCount)) : undefined;
}

// Applies `update` to the latest stored marks, so that those entered in another tab are kept.
function updateMarks(update) {
  loadMarks();
  update();
  accessStorage((storage) => storage.setItem(storageKey, JSON.stringify({ marks: enteredMarks, place: currentIndex })));
}

function saveSheet() {
  const rows = [sheet.header, ...sheet.rows.map(([number, , ...rest], row) => [number, getMark(row), ...rest])];
  const lines = rows.map((cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n");
  // Without the byte-order mark, Excel reads UTF-8 as the local code page.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: sheet.file_name }).click();
}

// Decodes the full texts from the key of `row`: deflated JSON in URL-safe base64, with a prefix letter in each cell.
async function decodeTexts(row) {
  const key = row.slice(sheet.header.indexOf("key")).map((cell) => cell.slice(1)).join("");
  const bytes = Uint8Array.from(atob(key.replaceAll("-", "+").replaceAll("_", "/")), (character) => character.charCodeAt(0));
  const [query, candidate, positives] = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  return { query, document: candidate, positive: positives[0] };
}
