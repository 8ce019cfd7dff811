// Requests to the service. docs/serve-api.md describes the routes.

const TIMEOUT_MS = 20000;

/** Resolves to the answer's JSON, or throws an Error whose message is for the viewer. */
async function request(method, path, body) {
  const options = { method, signal: AbortSignal.timeout(TIMEOUT_MS) };
  if (body) {
    options.headers = { "Content-Type": "application/json" };
    options.body = JSON.stringify(body);
  }
  let response, text;
  try {
    response = await fetch(path, options);
    text = await response.text();
  } catch {
    throw new Error("The service does not answer.");
  }
  const isJson = response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? JSON.parse(text) : null;
  if (!response.ok) throw new Error(answer?.error ?? `The service answered ${response.status}.`);
  return answer;
}

function shapePath(camera, { kind, name }) {
  return `/api/cameras/${encodeURIComponent(camera)}/${kind}s/${encodeURIComponent(name)}`;
}

export const getSession = () => request("GET", "/api/session");
export const logIn = (password) => request("POST", "/api/login", { password });
export const logOut = () => request("POST", "/api/logout", {});
export const getEvents = (query) => request("GET", `/api/events?${query}`);
export const getHistory = (query) => request("GET", `/api/history?${query}`);
export const deleteShape = (camera, shape) => request("DELETE", shapePath(camera, shape));
export const putShape = (camera, shape) =>
  request("PUT", shapePath(camera, shape), { points: shape.points });
