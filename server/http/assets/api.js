// Calls the server that gave this page. Paths are relative, so that a proxy may add a prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (/[^ -~]/.test(key)) throw new ApiError("The API key must be printable ASCII.");
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError("The server does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may be a page.
  throw new ApiError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

export async function listModels(key) {
  const { data } = await (await call("v1/models", key)).json();
  return data.map((model) => model.id);
}

export async function listJobs(key) {
  return (await (await call("v1/fine_tuning/jobs", key)).json()).data;
}

// A page of a job's events, from the one that follows `after`, or from the first.
export async function listEvents(job, after, key) {
  const query = new URLSearchParams({ order: "asc", limit: 5000, ...(after && { after }) });
  return (await call(`v1/fine_tuning/jobs/${job}/events?${query}`, key)).json();
}

export async function readMetrics() {
  return (await call("metrics", "", { signal: AbortSignal.timeout(5000) })).text();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

// Yields the chunks of a reply, each with the usage so far.
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { continuous_usage_stats: true },
  });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error.message);
    yield chunk;
  }
  throw new ApiError("The connection ended before the reply did.");
}
