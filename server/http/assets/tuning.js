// Shows the fine-tuning job that is running, or else the newest, and plots its loss.
import { listEvents, listJobs } from "./api.js";
import { byId } from "./dom.js";
import { Plot } from "./plot.js";
import { apiKey } from "./settings.js";

const PERIOD_SECONDS = 2;
const MAX_POINTS = 200;

const format = (loss) => loss.toLocaleString("en", { maximumSignificantDigits: 3 });

// The means of runs of neighbours, so that a long job's curve is light and can be read.
function thinned(points) {
  const size = Math.ceil(points.length / MAX_POINTS);
  const means = [];
  for (let begin = 0; begin < points.length; begin += size) {
    const run = points.slice(begin, begin + size);
    means.push({ x: run.at(-1).x, y: run.reduce((sum, point) => sum + point.y, 0) / run.length });
  }
  return means;
}

class JobView {
  #lastEvent = "";
  #numSteps = 0;
  #step = 0;
  #series = [
    { key: "train_loss", title: "Loss", kind: "throughput" },
    { key: "valid_loss", title: "Validation loss", kind: "latency" },
  ].map((series) => ({ ...series, plot: new Plot({ ...series, format }), points: [] }));

  constructor(id) {
    this.id = id;
  }

  async #readEvents() {
    for (let more = true; more; ) {
      const page = await listEvents(this.id, this.#lastEvent, apiKey());
      for (const { id, type, data } of page.data) {
        this.#lastEvent = id;
        if (type !== "metrics") continue;
        [this.#step, this.#numSteps] = [data.step, data.total_steps];
        for (const { key, points } of this.#series) {
          if (Number.isFinite(data[key])) points.push({ x: data.step, y: data[key] });
        }
      }
      more = page.has_more;
    }
  }

  async update(job) {
    await this.#readEvents();
    const progress = this.#step > 0 ? ` · step ${this.#step} of ${this.#numSteps}` : "";
    byId("job-status").textContent = job.status.replace("_", " ") + progress;
    byId("job-note").textContent = job.error?.message ?? job.fine_tuned_model ?? job.id;
    const shown = this.#series.filter(({ points }) => points.length > 0);
    for (const { plot, points } of shown) plot.draw(thinned(points), 0, this.#numSteps);
    byId("job-plots").replaceChildren(...shown.map(({ plot }) => plot.element));
  }
}

// Calls `onModel` when a job has made one. Returns a function to call when a server that refused
// may have changed its mind.
export function startTuning(onModel) {
  let view = null;
  let models = "";
  let refusedKey = null; // Fine-tuning is off, or this key is not the admin's.

  async function update() {
    const jobs = await listJobs(apiKey());
    const made = jobs.map((job) => job.fine_tuned_model ?? "").join("");
    if (made !== models) onModel();
    models = made;
    const job = jobs.find(({ status }) => status === "running") ?? jobs[0];
    if (job && job.id !== view?.id) view = new JobView(job.id);
    if (job) await view.update(job);
    byId("tuning").hidden = !job;
  }

  async function poll() {
    const key = apiKey();
    if (!document.hidden && key !== refusedKey) {
      await update().catch((error) => {
        if (![400, 401, 403].includes(error.status)) return; // The next try may pass.
        refusedKey = key;
        byId("tuning").hidden = true;
      });
    }
    setTimeout(poll, PERIOD_SECONDS * 1000);
  }
  poll();
  return () => (refusedKey = null);
}
