// Calls to the gateway. The session is a cookie that scripts cannot read.

import { isOneStatement } from "./sql.js";

/**
 * The cookie counts only with this header, which holds the session's guard. Cookies also go to a host's other ports,
 * so the guard is kept in local storage, which does not.
 */
const GUARD = "Cloakroom-Console";
const NO_GUARD = "none";
const UNREACHABLE = "The gateway cannot be reached. Check that it is running, and try again.";
const BROKEN = "The answer broke off before its end, so none of it was kept.";

let onSessionEnd = () => {};

export class Problem extends Error {
  /** `status` is 0 if there was no whole answer. */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export function whenSessionEnds(listener) {
  onSessionEnd = listener;
}

/** Calls `/console/login` or `/console/setup`, and gives who the user is. */
export async function openSession(path, body) {
  const { guard, ...me } = await call(path, body, undefined, (response) => response.json(), NO_GUARD);
  localStorage.setItem(GUARD, guard);
  return me;
}

export async function closeSession() {
  await post("/console/logout", {});
  localStorage.removeItem(GUARD);
}

export function post(path, body, signal) {
  return call(path, body, signal, async (response) => JSON.parse((await response.text()) || "{}"));
}

/** Gives `{ columns, rows, is_cut, message }`. */
export function run(sql, params = [], signal = undefined) {
  return post("/console/query", { sql, params }, signal);
}

/** Runs statements in turn, up to the first error, and gives the last one's message. */
export async function runAll(statements) {
  // A filter or a view's query is typed as SQL, and must not bring a statement of its own along.
  if (!statements.every(isOneStatement)) throw new Problem(400, "Leave out the semicolon, and what follows it.");
  let message = null;
  for (const statement of statements) ({ message } = await run(statement));
  return message;
}

/** All of a statement's rows, as objects. For the catalog's lists, which `run` would cut short. */
export async function list(sql, params = []) {
  return (await post("/v1/sql", { sql, params })).rows;
}

/** The whole result as a Blob. A stream that breaks is an error. */
export function csv(sql, signal) {
  return call("/console/csv", { sql }, signal, (response) => response.blob());
}

/** Streams a file to the gateway. `fetch` cannot report progress. */
export function upload(file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const [request, guard] = [new XMLHttpRequest(), currentGuard()];
    request.open("POST", `/console/uploads?name=${encodeURIComponent(file.name)}`);
    request.setRequestHeader(GUARD, guard);
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onload = () =>
      request.status < 300 ? resolve(request.response) : reject(problem(request.status, request.response, guard));
    request.onerror = () => reject(new Problem(0, "The upload broke off before its end. Try again."));
    request.onabort = () => reject(signal.reason);
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });
}

export function isCancelled(error) {
  return error.name === "AbortError";
}

async function call(path, body, signal, read, guard = currentGuard()) {
  const lost = (detail) => (error) => Promise.reject(signal?.aborted ? error : new Problem(0, detail));
  const headers = { [GUARD]: guard, "Content-Type": "application/json" };
  const response = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal }).catch(
    lost(UNREACHABLE),
  );
  if (!response.ok) throw problem(response.status, await response.json().catch(() => null), guard);
  return read(response).catch(lost(BROKEN));
}

function currentGuard() {
  return localStorage.getItem(GUARD) ?? NO_GUARD;
}

function problem(status, body, guard) {
  // A late refusal of an older session says nothing of this one.
  if (status === 401 && guard === currentGuard()) {
    localStorage.removeItem(GUARD);
    onSessionEnd();
  }
  return new Problem(status, body?.detail ?? `The gateway answered with the status ${status}.`);
}
