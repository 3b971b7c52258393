// Polls `persist view` for its state, and shows it. Names and messages are untrusted, so none is parsed as HTML.

import { drawHistory, drawImage, drawScoreMap } from "./charts.js";

const POLL_INTERVAL_MS = 150;
const REQUEST_TIMEOUT_MS = 5000;
const HTTP_FORBIDDEN = 403;
const MIN_SHOWN_AGE_S = 2;
const FRACTION_DIGITS = { "px/s": 1, "rad/s": 3 };
const INVALID_TOKEN = {
  status: "no access",
  text: "The token in this URL is missing, or is that of an earlier run. Open the URL that persist view printed.",
};
const NO_RESPONSE = { status: "no connection", text: "persist view does not respond. Is it still running?" };

const getElement = (id) => document.getElementById(id);
const pageUrl = new URL(location); // holds the token and the chosen stream, so that a reload keeps both
// The last response, and its stream with the history and the pictures of earlier responses.
let displayedState = null;
let displayedStream = null;

// Formatting.

const formatCount = (count) => Math.round(count).toLocaleString("en");
const formatSensor = (sensor) => sensor?.join("x");
const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

/** Returns one string for each component, and one for the uncertainty. Digits are not grouped by commas. */
function formatEstimate({ estimate, uncertainty }, { axes, unit }) {
  const digits = FRACTION_DIGITS[unit];
  const format = new Intl.NumberFormat("en", {
    minimumFractionDigits: digits,
    maximumFractionDigits: digits,
    useGrouping: false,
    signDisplay: "negative",
  });
  const roundedUncertainty = Math.ceil(uncertainty * 10 ** digits) / 10 ** digits;
  return [
    ...axes.map((name, index) => `${name} ${format.format(estimate[index])}`),
    `± ${format.format(roundedUncertainty)} ${unit}`,
  ];
}

function formatWindow(result) {
  const name = `${result.partial ? "partial window" : "window"} ${result.window}`;
  const span = result.span_ms === null ? "" : ` in ${result.span_ms.toFixed(1)} ms`;
  return `${name}: ${formatCount(result.events)} events${span}`;
}

function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s ago`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min ago`;
  return `${Math.floor(seconds / 3600)} h ago`;
}

// Updating the document. Unchanged nodes are kept, so that the user's text selection and open menu survive.

function createElement(tagName, textContent, className = "") {
  return Object.assign(document.createElement(tagName), { textContent, className });
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function setChildren(element, children) {
  const isUnchanged = children.length === element.children.length
    && children.every((child, index) => child.isEqualNode(element.children[index]));
  if (!isUnchanged) element.replaceChildren(...children);
}

function showNotices(id, notices) {
  setChildren(getElement(id), notices.map(({ text, command }) => {
    const paragraph = createElement("p", text);
    if (command) paragraph.append(createElement("code", command));
    return paragraph;
  }));
}

function showStatus(status) {
  setText(getElement("status"), status);
  getElement("status").dataset.status = status;
}

function showStreamMenu({ streams, stream }) {
  const menu = getElement("stream");
  const chosenId = pageUrl.searchParams.get("stream");
  const isAutomatic = !streams.some(({ id }) => id === chosenId);
  const describe = ({ name, sensor, activity }) => joinParts(name, formatSensor(sensor), activity);
  const labels = new Map([
    ["", isAutomatic && stream ? `automatic: ${joinParts(stream.name, formatSensor(stream.sensor))}` : "automatic"],
    ...streams.map((listed) => [listed.id, describe(listed)]),
  ]);
  for (const option of [...menu.options]) {
    if (labels.has(option.value)) setText(option, labels.get(option.value));
    else option.remove();
    labels.delete(option.value);
  }
  for (const [id, label] of labels) menu.add(new Option(label, id));
  const value = isAutomatic ? "" : chosenId;
  if (menu.value !== value) menu.value = value;
  menu.hidden = !streams.length;
}

function showEstimate(state) {
  const { headline, newer } = state.stream;
  const parts = headline ? formatEstimate(headline, state) : ["no estimate yet"];
  setChildren(getElement("estimate"), parts.map((part) => createElement("span", part)));
  getElement("headline").classList.toggle("stale", !headline || headline.stale || Boolean(state.outage));
  getElement("headline").classList.toggle("partial", Boolean(headline?.partial));
  setText(getElement("estimate-details"), !headline ? "" : joinParts(
    formatWindow(headline),
    headline.matrix !== null && `matrix ${headline.matrix}`,
    headline.edge && "on the grid's edge",
    (headline.stale || headline.age_s >= MIN_SHOWN_AGE_S) && formatAge(headline.age_s),
  ));
  let newerText = "";
  if (newer) {
    const outcome = newer.estimate ? formatEstimate(newer, state).join(" · ") : `no estimate: ${newer.reason}`;
    newerText = `Latest is ${joinParts(formatWindow(newer), outcome, newer.matrix !== null && `matrix ${newer.matrix}`)}`;
  }
  setText(getElement("newer"), newerText);
}

function showStatistics({ source, stream, rate, lag_ms, gaps, missed, log }) {
  const texts = {
    source,
    "stream-details": stream ? joinParts(stream.name, formatSensor(stream.sensor), stream.id !== source && `id ${stream.id}`) : "none",
    rate: `${formatCount(rate)} events/s`,
    lag: lag_ms === null ? "-" : `${formatCount(lag_ms)} ms`,
    gaps: gaps ? `${formatCount(gaps)}, skipping ${formatCount(missed)} events` : "none",
    log: log.join("\n"),
  };
  for (const [id, text] of Object.entries(texts)) setText(getElement(id), text);
  getElement("statistics").hidden = false;
}

function showPictures() {
  const { result, raw, sharp, scores } = displayedStream.pictures ?? {};
  const captions = { raw: "", sharp: "", scores: "" };
  if (result) {
    const hasWinner = result.estimate || result.matrix !== null;
    captions.raw = formatWindow(result);
    captions.sharp = hasWinner ? `gain ${result.gain?.toFixed(2) ?? "unknown"}` : "no estimate, so not warped";
    captions.scores = hasWinner ? "yellow is highest; the ring is the winner" : result.reason;
  }
  for (const [id, text] of Object.entries(captions)) setText(getElement(`${id}-caption`), text);
  drawImage(document.querySelector("#raw canvas"), raw);
  drawImage(document.querySelector("#sharp canvas"), sharp);
  drawScoreMap(document.querySelector("#scores canvas"), document.querySelector("#scores svg"), scores);
}

function showHistory() {
  const { axes, unit } = displayedState;
  setChildren(getElement("legend"), axes.map((name, index) => createElement("span", name, `series-${index}`)));
  drawHistory(document.querySelector("#history svg"), displayedStream.history, axes, unit);
}

function showState(state) {
  const { stream } = state;
  displayedState = state;
  displayedStream = stream && { ...displayedStream, ...stream };
  showStatus(state.outage?.status ?? stream?.activity ?? "waiting for events");
  const streamErrors = state.streams
    .filter(({ error }) => error)
    .map(({ name, error }) => ({ text: `Some events of ${name} were not scored: ${error}` }));
  showNotices("notices", [state.outage ?? state.notice, ...streamErrors].filter(Boolean));
  showNotices("instruction-steps", state.instructions);
  getElement("instructions").hidden = !state.instructions.length;
  getElement("headline").hidden = !stream;
  getElement("results").hidden = !stream;
  showStreamMenu(state);
  showStatistics(state);
  if (!stream) return;
  showEstimate(state);
  if ("pictures" in stream) showPictures();
  if ("history" in stream) showHistory();
}

function showFailure({ status, text }) {
  showStatus(status);
  showNotices("notices", [{ text }]);
  getElement("headline").classList.add("stale");
  getElement("statistics").hidden = true;
  if (displayedStream?.headline) setText(getElement("estimate-details"), formatWindow(displayedStream.headline));
}

// Requests and user input.

/** Returns `{ state }` or `{ failure }`. */
async function fetchState() {
  const query = new URLSearchParams({
    token: pageUrl.searchParams.get("token") ?? "",
    stream_id: pageUrl.searchParams.get("stream") ?? "",
    history_version: displayedStream?.history_version ?? "",
    pictures_version: displayedStream?.pictures_version ?? "",
  });
  try {
    const response = await fetch(`state?${query}`, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    return response.status === HTTP_FORBIDDEN ? { failure: INVALID_TOKEN } : { state: await response.json() };
  } catch {
    return { failure: NO_RESPONSE };
  }
}

async function pollState() {
  const { state, failure } = await fetchState();
  setTimeout(pollState, POLL_INTERVAL_MS);
  if (failure) showFailure(failure);
  else showState(state);
}

function chooseStream(id) {
  if (id) pageUrl.searchParams.set("stream", id);
  else pageUrl.searchParams.delete("stream");
  history.replaceState(null, "", pageUrl);
}

/** The figure itself moves into the dialog, so that it continues to update. */
function toggleEnlargement(figure) {
  const dialog = getElement("enlarged");
  if (dialog.open) {
    dialog.close();
    return;
  }
  const button = figure.querySelector("button");
  const placeholder = document.createElement("div");
  figure.replaceWith(placeholder);
  dialog.append(figure);
  button.textContent = "Close";
  dialog.addEventListener("close", () => {
    placeholder.replaceWith(figure);
    button.textContent = "Enlarge";
    button.focus();
  }, { once: true });
  dialog.showModal();
}

const resizeObserver = new ResizeObserver(() => {
  if (!displayedStream) return;
  showPictures();
  showHistory();
});
for (const figure of document.querySelectorAll("figure")) {
  const frame = figure.querySelector(".frame");
  resizeObserver.observe(frame);
  for (const target of [frame, figure.querySelector("button")]) {
    target.addEventListener("click", () => toggleEnlargement(figure));
  }
}
getElement("stream").addEventListener("change", (event) => chooseStream(event.target.value));
pollState();
