// The parts of the agent's answers that the page reads. `docs/openapi.json` has all of them.

/**
 * @typedef {{cpus: number, memory_mib: number, gpus: number}} Resources
 * @typedef {{name: string, enforcing: boolean, cordoned: boolean, cgroup_version: string, capacity: Resources,
 *   available: Resources, short_gpus: number, short_seconds: number, warnings: {detail: string}[]}} NodeReport
 * @typedef {{pid: number, user: string?, program: string?, memory_mib: number?, allocation: string?,
 *   only_draws?: boolean}} Process
 * @typedef {{id: string, index: number, model: string?, pci_address: string?, memory_mib: number?,
 *   memory_used_mib: number?, utilization_percent: number?, temperature_celsius: number?, idle_since: string?,
 *   available: boolean, allocations: string[], reservation: string?, processes: Process[],
 *   withheld: {reason: string, detail: string?, fix?: string}[]}} Gpu
 * @typedef {{a: string, b: string, score: number}} Link
 * @typedef {{id: string, gpu_ids: string[], from: string, until: string, users: string[], groups: string[],
 *   reason: string?, in_the_way: string[]}} Reservation
 * @typedef {{node: NodeReport, gpus: Gpu[], running: Map<string, Allocation>, reservations: Reservation[]}} Host
 *
 * @typedef {{gpu_count?: number, gpu_ids?: string[], model?: string, min_gpu_memory_mib?: number, share_mib?: number,
 *   cpus?: number, memory_mib?: number, lease_seconds?: number, preemptible?: boolean, requeue?: boolean,
 *   name?: string, labels?: Record<string, string>, after?: string[]}} JobRequest
 * @typedef {{gpu_seconds: number, idle_gpu_seconds: number?, energy_joules: number?}} Amounts
 * @typedef {{id: string, number: number, state: string, owner: string?, request: JobRequest, priority: number,
 *   queue_position: number?, waiting: {detail: string}?, estimated_start: string?, likely_start: string?,
 *   cpus: number?, memory_mib: number?, time_limit_seconds: number?, command: string[]?, created_at: string,
 *   outcome: string?, exit_code: number?}} Work What jobs and allocations have in common.
 * @typedef {Work & {gpus: {id: string, index: number}[], granted_at: string?, drain_at?: string, kill_at: string?,
 *   released_at: string?, release_detail: string?, signal: string?, idle_seconds: number?, retried_as: string?,
 *   stats: Amounts & {mean_utilization_percent: number?, peak_gpu_memory_mib: number?,
 *   peak_memory_mib: number?, user_cpu_seconds: number?, system_cpu_seconds: number?}}} Allocation
 * @typedef {{indexes: string, size: number, max_running: number?, states: Record<string, number>,
 *   outcomes: Record<string, number>}} Members
 * @typedef {Work & {submitted: boolean, started_at: string?, ended_at: string?, attempts: Allocation[],
 *   array: Members?, member_of: {id: string, number: number, index: number}?,
 *   terms: {after_any?: string[], after_failed?: string[], after_each?: string[], continuations?: number,
 *   retries?: number}}} Job
 * @typedef {{jobs: Job[], next: number?}} Jobs
 * @typedef {{waiting: number, first: Allocation[], arrays?: {id: string, next: string, members: Members}[]}} Queue
 *
 * @typedef {{from: string, until: string, owners: {owner: string?, gpu_seconds: number}[]}} Stretch
 * @typedef {{since: string, until: string, gpus: {id: string?, stretches: Stretch[]}[]}} History
 * @typedef {Amounts & {key: string?, jobs: number}} Usage
 */

export {};
