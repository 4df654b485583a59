// Queues, and the jobs in them.

import { list, runAll } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { clip, duration } from "../lib/format.js";
import { spell } from "../lib/sql.js";
import { action, card, choice, field, input, rowAction } from "../parts/controls.js";
import { ask, confirmSql } from "../parts/form.js";
import { listing } from "../parts/listing.js";
import { badge } from "../parts/marks.js";
import { empty, failure, notify } from "../parts/states.js";

/** Each look is two records in the audit log, so it is not more often. */
const POLL_MILLISECONDS = 5000;

export async function jobsPage({ me, signal }) {
  const errors = h("div", { class: "errors" });
  const changing = (work) => () => work().then(refresh);
  const follow = choice({ type: "checkbox", checked: true }, "Every five seconds");
  const whose = me.is_administrator ? "Queries, loads and rotations" : "Your queries and loads";
  const jobs = listing({
    noun: "jobs",
    tools: [action("Refresh", refresh), follow],
    blank: empty("No jobs", `${whose} show here while they run.`),
    columns: [
      ["Job", (job) => job.job],
      ["State", (job) => badge(job.state, job.state === "running" ? "good" : "wary")],
      ["User", (job) => job.user],
      ["Queue", (job) => job.queue],
      ["Priority", (job) => job.priority, "number"],
      ["For", (job) => duration(Number(job.seconds))],
      ["Statement", (job) => h("code", {}, clip(job.statement ?? "", 200)), "wraps"],
      ["Actions", (job) => jobActions(job, changing), "actions"],
    ],
  });
  const editor = (queue) =>
    rowAction(
      "Edit",
      `queue ${queue.queue}`,
      changing(() => editQueue(queue)),
    );
  const queues = listing({
    noun: "queues",
    tools: me.is_administrator && action("New queue", changing(editQueue)),
    blank: empty("No queue is open to you", "Ask an administrator for SUBMIT on one."),
    columns: [
      ["Queue", (queue) => h("strong", {}, queue.queue), "wraps"],
      ["Running", (queue) => queue.running, "number"],
      ["Waiting", (queue) => queue.waiting, "number"],
      ["Weight", (queue) => queue.weight, "number"],
      ["Most at once", (queue) => queue.concurrency ?? h("small", {}, "no limit"), "number"],
      ["Memory", (queue) => `${queue.memory}%`, "number"],
      ...(me.is_administrator ? [["Actions", editor, "actions"]] : []),
    ],
  });

  async function refresh() {
    const [jobRows, queueRows] = await Promise.all([list("SHOW JOBS"), list("SHOW QUEUES")]);
    jobs.set(jobRows);
    queues.set(queueRows);
    fill(errors);
  }

  async function poll() {
    if (signal.aborted) return;
    // An open dialog gives the focus back to the button that opened it, which must then still be there.
    const isWatched = errors.isConnected && !document.hidden && !document.querySelector("dialog");
    if (isWatched && follow.control.checked) await refresh().catch((error) => fill(errors, failure(error)));
    setTimeout(poll, POLL_MILLISECONDS);
  }

  await refresh();
  setTimeout(poll, POLL_MILLISECONDS);
  return [errors, card("Jobs", jobs.element), card("Queues", queues.element)];
}

function jobActions({ job, user, priority }, changing) {
  const id = Number(job);
  const consequence = `It stops with an error for ${user}. A write is undone.`;
  const kill = () => confirmSql(`Kill job ${id}?`, consequence, "Kill", [`KILL JOB ${id}`]);
  const reorder = () => {
    const control = input("priority", { type: "number", min: -100, max: 100, value: priority, required: true });
    const fields = field("Priority", control, "From -100 to 100. Of a queue's waiting jobs, the highest starts first.");
    const submit = async (values) => notify(await runAll([`ALTER JOB ${id} PRIORITY ${Number(values.priority)}`]));
    return ask(`The priority of job ${id}`, { fields, label: "Set", submit });
  };
  return [
    rowAction("Priority", `of job ${id}`, changing(reorder)),
    rowAction("Kill", `job ${id}`, changing(kill), "danger"),
  ];
}

/** Without a queue, makes one. */
function editQueue({ queue, weight = 1, concurrency, memory = 100 } = {}) {
  const amount = (name, value, max) => input(name, { type: "number", min: 1, max, value, required: Boolean(max) });
  const fields = [
    !queue && field("Name", input("name", { required: true })),
    field("Weight", amount("weight", weight, 64), "Its share of the processors while others are busy too."),
    field("Most jobs at once", amount("concurrency", concurrency), "Empty for no limit."),
    field("Memory", amount("memory", memory, 100), "The percentage of the gateway's that its jobs may hold."),
  ];
  async function submit(values) {
    const options = ["weight", "concurrency", "memory"].map((name) => `${name} = ${Number(values[name]) || "NULL"}`);
    const start = queue ? `ALTER QUEUE ${spell(queue)} SET` : `CREATE QUEUE ${spell(values.name.trim())} WITH`;
    notify(await runAll([`${start} (${options.join(", ")})`]));
  }
  return ask(queue ? `The queue ${queue}` : "New queue", { fields, label: queue ? "Save" : "Create", submit });
}
