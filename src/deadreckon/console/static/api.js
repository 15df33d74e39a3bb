// Requests. The token travels in a header, which no other site can make a browser send, as it could a cookie.

export function takeToken() {
  const token = location.hash.match(/^#token=([\w-]+)$/)?.[1];
  if (!token) return;
  localStorage.setItem("token", token);
  history.replaceState(null, "", "#/tasks");
}

export function query(values) {
  const text = String(new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== "")));
  return text && `?${text}`;
}

async function request(path, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}`, "Content-Type": "application/json" };
  let response, answer;
  try {
    response = await fetch(`api/${path}`, { headers, ...options });
    answer = await response.json();
  } catch {
    const message = response ? `The console answered ${response.status}.` : "The console does not answer.";
    throw Object.assign(new Error(message), { code: "offline" });
  }
  if (!response.ok) throw Object.assign(new Error(answer.error.message), { code: answer.error.code });
  return answer;
}

export const get = (path, values = {}) => request(path + query(values));
export const post = (path, body) => request(path, { method: "POST", body });

// main.js listens. A view asks to be drawn again from what it has, or to have its data read again.
export const redraw = () => dispatchEvent(new Event("redraw"));
export const reload = (notice) => dispatchEvent(new CustomEvent("reload", { detail: notice }));
// A warning stays until it is dismissed.
export const warn = (text) => dispatchEvent(new CustomEvent("warn", { detail: text }));
