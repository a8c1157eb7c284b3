"""What the mutation check takes out of the protocol. Each edit is (file, old, new)."""

# The rules are numbered as in docs/architecture.md. D is for early sends, G for GPUs, A for async,
# F for frozen tensors, L for local steps, and S for sharded streams.
BY_SEEDS = {
    "1: keep results that are not valid, and apply them whatever their parent": [
        ("broker/replica/replica.c", "result_log_purge(&broker->result_log, lineage);", ""),
        (
            "broker/replica/replica.c",
            "!versions_equal(next->result.parent, session->replica.holds) ||",
            "",
        ),
    ],
    "L: forget the passes that a merge lacks": [
        ("worker/state/owed.c", "step < (uint64_t)header[MERGE_TO]; step++", "false;"),
    ],
    "L: take an owed pass for done though its node was late": [
        (
            "worker/state/owed.c",
            "due_in(owed, round, i) >= steps_done(header, owed_slot(spec, i))",
            "due_in(owed, round, i) == NEVER",
        ),
    ],
    "L: leave owed passes out of the last step": [
        ("worker/state/owed.c", "if (round.is_last)", "if (false)"),
    ],
    "L: do owed passes while a merge may still overlap": [
        ("worker/state/owed.c", "header[MERGE_OVERLAPS] > 0;", "false;"),
    ],
    "L: begin a stream's last step without a merge": [
        ("worker/loop/loop_local.c", "&& !assign->ends_job", "&& false"),
    ],
    "S: begin a step past the end of a sharded stream": [
        (
            "worker/loop/loop_sync.c",
            "if (admitted != LOOP_WAIT) return admitted == LOOP_STEP ?",
            "return admitted <= LOOP_WAIT || admitted == LOOP_STEP ?",
        ),
    ],
    "S: keep the lengths of the shards out of the state": [
        ("worker/loop/loop_sync.c", "sharded_apply_result(loop);", ""),
    ],
    "S: plan no end for a sharded stream": [
        (
            "coord/plan/triggers.c",
            "plan->stop_at > max_u64(progress_total_steps(coord), plan->base.step) ||",
            "",
        ),
    ],
    "S: take a step for one of the first epoch without having seen a sample of it": [
        (
            "worker/state/readers.c",
            "wanted->sample < readers_seen(readers, wanted->dealt.shard)",
            "true",
        ),
    ],
    "A: give a worker batches past the end of a sharded stream again and again": [
        ("broker/ps/client.c", "held_back |= ps_client->beyond_end &&", "held_back |= false &&"),
    ],
    "2: commit a checkpoint that is not valid": [
        (
            "coord/checkpoint/commit.c",
            "lineage_contains(&coord->job.record.lineage, id.state) && (newest == NULL",
            "(newest == NULL",
        ),
        (
            "coord/integrity/drift.c",
            "!lineage_contains(&coord->job.record.lineage, order->state) ||",
            "",
        ),
        (
            "coord/integrity/drift.c",
            "!lineage_contains(&coord->job.record.lineage, comparison->order.state) ||",
            "",
        ),
        (
            "coord/checkpoint/commit.c",
            "ASSERT(lineage_contains(&coord->job.record.lineage, checkpoint->id.state));",
            "",
        ),
    ],
    "2: keep checkpoints above a lower base": [
        ("coord/plan/change.c", "checkpoints_withdraw_above(coord, plan->base.step);", ""),
    ],
    "3: reuse a contribution that has only some of its slots left": [
        (
            "worker/loop/loop_sync.c",
            "if (!range_contains(assign->slots, part->slots) ||",
            "if (!ranges_overlap(assign->slots, part->slots) ||",
        ),
    ],
    "3: let a node's sum outlive its plan": [
        ("broker/broker.c", "if (envelope->plan < broker->plan->number) return;", ""),
        ("broker/sync/step.c", " && message->part.comm == broker->plan->number", ""),
        (
            "broker/broker.c",
            "if (links_receive(",
            "if (envelope->plan == broker->plan->number && links_receive(",
        ),
    ],
    "4: reuse a contribution on a state that was loaded since": [
        (
            "worker/loop/loop_sync.c",
            ": LOOP_RESULT; loop_forget_step(loop);",
            ": LOOP_RESULT; if (message->type != MSG_LOAD) loop_forget_step(loop);",
        ),
    ],
    "5: choose a base without waiting for a silent holder": [
        (
            "coord/plan/recovery_point.c",
            "if (!base->rolls_back && awaits_holder(coord, base->version))",
            "if (false)",
        )
    ],
    "6: let a stale follower beat a newer checkpoint": [
        (
            "coord/plan/recovery_point.c",
            "if (base->version.plan != 0 && base->version.step >= checkpoint->id.state.step)",
            "if (base->version.plan != 0)",
        )
    ],
    "7: never repeat lost chunks": [
        ("broker/transport/loss_detection.c", "REPEAT_PAUSE_MS; return true;", "0; return false;"),
    ],
    "7: forget the last step's sums at once": [
        (
            "broker/allreduce/progress.c",
            "if (!allreduce->finished || comm->self->first_chunk >= allreduce->chunks_count)",
            "if (true)",
        ),
    ],
    "8: go on under the old plan after a restart, until a node is lost": [
        (
            "coord/plan/triggers.c",
            "bool any_member = false;",
            "bool any_member = false; if (plan->number == 0 && coord->job.record.plan != 0 "
            "&& nodes_count_up(coord) == coord->membership.nodes_count) return false;",
        )
    ],
    "8: count a plan number that never got a base": [
        (
            "coord/membership/nodes.c",
            "context_request_change(coord);",
            "context_request_change(coord); if (record_last_plan_with_base(coord) < "
            "record->plan) record_forget_lineage(coord);",
        )
    ],
    "D: keep what has come of an early send that is withdrawn": [
        ("broker/allreduce/inputs.c", "if (withdrawn && allreduce->ready.count > 0)", "if (false)"),
    ],
    "D: take a chunk of an earlier attempt": [
        (
            "broker/allreduce/allreduce.c",
            "if (message->part.attempt < allreduce->attempt)",
            "if (false)",
        ),
    ],
    "G: take a communicator's sum before every rank has said that it has it": [
        (
            "broker/sync/nccl_comm.c",
            "else if (event->kind == NCCL_COMM_REDUCED) nccl_rank->reducing = false;",
            "else if (event->kind == NCCL_COMM_REDUCED) { EACH (peer, broker, workers) "
            "peer->session.sync.nccl_rank.reducing = false; }",
        ),
    ],
    "G: hand in a contribution that an aborted sum has overwritten": [
        (
            "worker/loop/sum_with_nccl.c",
            "loop->parts->is_spent = nccl_",
            "loop->parts->is_spent = false && nccl_",
        ),
    ],
    "G: take a result for uploaded although its all-gather was aborted": [
        (
            "broker/sync/nccl_step.c",
            "broker->nccl_comm.copied = broker->nccl_comm.uploading =",
            "nccl_upload_end(broker); broker->nccl_comm.copied =",
        ),
    ],
    "F: leave frozen tensors out for a receiver that has others": [
        ("common/tensor/snapshot.c", "prefix.frozen == has_frozen &&", "has_frozen != 0 &&"),
    ],
    "A: commit a push that only some servers have": [
        ("broker/ps/sequencer.c", "staged >= broker->ps.servers", "staged >= 1"),
    ],
    "A: commit a push that is too stale": [
        ("broker/ps/sequencer.c", "verdict.staleness <= broker->last_reply->staleness", "true"),
    ],
    "A: commit a batch a second time": [
        (
            "common/proto/commit_log.c",
            "? pending_batches_include(pending_batches, batch)",
            "? true",
        ),
    ],
    "A: forget whose pushes the last plan has committed": [
        ("common/proto/commit_log.c", "set_last_commit(commit_log, commit);", ""),
    ],
    "A: keep a shard without the commits that it has missed": [
        (
            "broker/ps/server.c",
            "(planned->held != 0 && !catch_up_with(server, commit_log))",
            "false",
        ),
    ],
    "A: tell a worker of its commit before every server has heard of it": [
        (
            "broker/ps/client.c",
            "ps_client.staleness = staleness; pull_begin(broker, worker, step);",
            "ps_client.staleness = staleness; give_verdict(broker, worker, true);",
        ),
    ],
}

# What random seeds would take too long to find, under the scenario that finds it.
BY_SCENARIO = {
    "reply-outlasts-term": {
        "a broker obeys any term": [
            ("broker/coord_contact.c", "message->envelope.term != broker->term.id", "false"),
        ],
    },
    "deposed-coordinator-publishes": {
        "a store writes a manifest in any term": [
            (
                "checkpoint/store/store.c",
                "MSG_WRITE_MANIFEST && is_of_current_term(store, request, &ok, &error)",
                "MSG_WRITE_MANIFEST",
            ),
        ],
    },
    "deposed-coordinator-prunes": {
        "a store prunes in any term": [
            (
                "checkpoint/store/store.c",
                "MSG_PRUNE && is_of_current_term(store, request, &ok, &error)",
                "MSG_PRUNE",
            ),
        ],
    },
    "deposed-coordinator-wakes": {
        "a write is taken for done whoever's term the place shows": [
            (
                "common/proto/term.c",
                "if (terms_equal(found, sent))",
                "if (!terms_equal(found, before))",
            ),
        ],
        "a write is tried again over another term": [
            (
                "common/proto/term.c",
                "terms_equal(found, before) ? WRITE_AGAIN : WRITE_LOST",
                "WRITE_AGAIN",
            ),
        ],
    },
    "every-answer-is-lost": {
        "a coordinator does not know its own write": [
            ("common/proto/term.c", "if (terms_equal(found, sent))", "if (false)"),
        ],
    },
    "coordinators-machine-is-lost": {
        "a new coordinator waits for the last one's node": [
            ("coord/membership/presence.c", "presence_on_hangup(coord, lost->incarnation);", ";"),
        ],
    },
    "node-is-cut-off": {
        "a coordinator does not show that it lives": [
            ("coord/coord.c", "persist_renew_term(coord);", ""),
        ],
    },
    "coordinator-is-cut-off": {
        "one node keeps the job from all others": [
            ("coord/election/election.c", "|| lost_coord || has_long_outnumbered(election)", ""),
        ],
    },
    "coordinator-loses-place": {
        "a coordinator that cannot store stays for good": [
            ("coord/election/election.c", "contact->cannot_store ||", ""),
        ],
        "a write that hangs is not reported": [
            (
                "coord/job/store.c",
                "(coord->store.in_flight && coord->now_ms >",
                "(false && coord->now_ms >",
            ),
        ],
    },
    "all-machines-get-notice": {
        "the last nodes leave before the place has their state": [
            ("coord/checkpoint/reconcile.c", "hold_last_nodes(&pass);", ""),
        ],
    },
    "place-falls-behind": {
        "--keep drops the last checkpoint that the place has": [
            ("coord/job/checkpoints.c", "&& checkpoint != newest_in_place(coord)", ""),
        ],
        "a checkpoint that has gone with its disks is waited for": [
            ("coord/plan/recovery_point.c", "drop_lost_with_nodes(coord, base->version);", ";"),
        ],
        "a store goes on pruning by a checkpoint that has been given up": [
            ("broker/checkpoint/storage.c", "|| storage->pruned_for != 0", ""),
        ],
    },
    "worker-stays-frozen": {
        "take a worker for responsive once nothing is asked of it": [
            ("broker/workers/liveness.c", "&& !worker->session.is_overdue", ""),
        ],
    },
    "plan-changes-while-a-gpu-hangs": {
        "give an earlier plan's sum no deadline while a rank computes": [
            ("broker/sync/nccl_step.c", "&& shows_who_is_late(broker)", ""),
        ],
    },
    "nodes-arrive-one-by-one": {
        "keep a worker that was started with another world size": [
            ("broker/workers/supervisor.c", "process->world_size != ranking->world_size ||", ""),
        ],
    },
    "spare-takes-over-a-rank": {
        "keep a worker whose rank a spare has taken over": [
            (
                "broker/workers/supervisor.c",
                "(ranking->has_streams || !session->admitted)",
                "false",
            ),
        ],
        "keep the positions out of the state": [
            ("worker/loop/loop_sync.c", "positions_apply_result(loop);", ""),
        ],
    },
    "rank-is-lost-for-good": {
        "finish without a rank's rest": [
            ("coord/policy/streams.c", "if (streams->exhausted && missing != NULL)", "if (false)"),
        ],
    },
    "steps-of-a-leaver-are-lost": {
        "take a rank for done in a state that was undone": [
            ("common/proto/lineage.c", "return version.step > 0 &&", "return false &&"),
        ],
    },
    "every-rank-is-awaited": {
        "go on without a rank that pauses": [
            ("coord/policy/stragglers.c", "|| coord->job.record.spec.every_rank)", ")"),
            (
                "coord/plan/candidates.c",
                "else if (coord->job.record.spec.every_rank)",
                "else if (false)",
            ),
        ],
        "go on without a rank that restarts": [
            (
                "coord/policy/streams.c",
                "(coord->job.record.spec.every_rank && survey.counts[RANK_COMING] > 0) ||",
                "",
            ),
        ],
        "wait for a node without a save": [
            (
                "coord/policy/streams.c",
                "if (undoes_an_end || needs_plan_now(coord, base, &survey))",
                "if (undoes_an_end)",
            ),
        ],
    },
    "batch-is-freed-after-the-end": {
        "give no more batches to a worker that has had one past the end": [
            ("broker/ps/client.c", "&& broker->plan->stop_at > worker->session.length;", ";"),
        ],
    },
    "silent-node-has-the-only-log": {
        "wait only for holders, and not for a log": [
            ("coord/plan/recovery_point.c", "(node->had_slots || lacks_results)", "node->had_slots")
        ],
    },
    "node-returns-with-void-state": {
        "keep a state that is not valid (rule 1)": [
            ("broker/replica/replica.c", " || !lineage_contains(lineage, replica->holds)", ""),
        ],
    },
    "shared-dir-changes-hands-twice": {
        "trust an earlier look at the shared dir": [
            (
                "broker/checkpoint/storage.c",
                "choice != storage->writer_choice && storage->path != NULL",
                "false",
            ),
        ],
    },
    "only-excluded-node-has-workers": {
        "leave the last workers out": [
            ("coord/plan/exclusion.c", "take_exclusions_back(coord); return;", "return;"),
            ("coord/plan/recovery_point.c", "if (without.plan == 0 || loses_work)", "if (false)"),
        ],
        "wait for ever for a log beyond a broken link": [
            ("coord/plan/mode_sync.c", "&& awaits_link(coord, with.step)", "")
        ],
    },
    "restart-while-only-node-is-silent": {
        "store a run without its silent nodes": [
            ("coord/handlers/persist.c", "undecided || all_silent ||", "undecided ||")
        ],
    },
    "restart-while-last-holder-is-silent": {
        "take a job for deserted before its holder has been heard": [
            (
                "coord/plan/desertion.c",
                "if (may_return && (node->had_slots || kind_of_job(coord)->state_on_servers) &&",
                "if (may_return && kind_of_job(coord)->state_on_servers &&",
            )
        ],
    },
    "only-server-drains": {
        "let the last server go without a save": [
            ("coord/plan/mode_ps.c", "MUST_MOVE_SHARDS : MUST_SAVE", "MUST_MOVE_SHARDS : MAY_GO")
        ],
    },
    "stop-before-workers-are-heard": {
        "stop without waiting for the nodes": [
            (
                "coord/plan/recovery_point.c",
                "(awaits_holder(coord, base->version) || awaits_search",
                "(awaits_search",
            )
        ],
    },
    "stop-while-server-is-silent": {
        "stop without hearing the servers": [
            ("coord/plan/recovery_point.c", "else if (awaits_holder(coord, live))", "else if (0)"),
        ],
    },
    "restart-after-going-back": {
        "forget that steps must be done again": [
            ("coord/job/restore.c", "new_run ? 0 : record->redo_from", "0")
        ],
    },
    "damage-shows-during-save": {
        "take going back to a late checkpoint for doing the steps again": [
            ("coord/job/record.c", "record.redo_from, step + 1)", "record.redo_from, step * 0)")
        ],
    },
    "workers-leave-apart": {
        "take the result that a plan rests on for applied": [
            ("coord/job/progress.c", "min_u64(coord->job.furthest_applied, step)", "step")
        ],
    },
    "last-holder-has-full-disk": {
        "leave a last holder's save to its own disk": [
            ("coord/checkpoint/commit.c", "else replication_order(pass, &target);", "")
        ],
        "give up a last holder's save when no disk takes it": [
            (
                "coord/checkpoint/commit.c",
                "else replication_order(pass, &target);",
                "else if (!replication_order(pass, &target)) return;",
            )
        ],
    },
    "stale-server-returns": {
        "ask only the workers how far the job has come": [
            (
                "coord/plan/recovery_point.c",
                ">= mode_of_job(coord)->furthest_known_step(coord)",
                ">= nodes_known_head(coord)",
            )
        ],
    },
    "database-is-older-before-start": {
        "take a plan without a base for the whole story": [
            (
                "coord/checkpoint/import.c",
                "coord->takeover.recorded_plan",
                "coord->takeover.known_plan",
            )
        ],
    },
    "last-holder-dies-after-handing-on": {
        "wait for a copy that nobody is told to write the manifest of": [
            ("coord/checkpoint/commit.c", "manifests_order(coord, &checkpoint);", ";")
        ],
    },
    "stop-beyond-broken-link": {
        "succeed with an older live state": [
            ("coord/plan/outcome.c", "if (!is_live ||", "if (1 ||")
        ],
    },
    "sequencer-is-cut-off": {
        "stand by the first exclusion": [
            ("coord/plan/exclusion.c", "SILENCE_MS / 2, &(const", "SILENCE_MS, &(const"),
            ("coord/plan/exclusion.c", "if (worst == NULL && any)", "if (0)"),
        ],
    },
    "damaged-replica-leaves-slowly": {
        "commit before all who leave have been compared": [
            ("coord/checkpoint/import.c", "if (!drift_leavers_have_voted(coord, state))", "if (0)")
        ],
    },
    "plan-changes-during-join": {
        "fetch the dropped results only once the state has come": [
            (
                "broker/replica/catch_up.c",
                "uint64_t step = find_gap(broker);",
                "uint64_t step = 0;",
            ),
        ],
        "keep no more results for a joiner": [
            ("broker/replica/replica.c", "return LOG_JOINERS;", "return LOG_FOLLOWERS;"),
        ],
    },
    "join-on-slow-link": {
        "ask for the rest of a transfer again on a timer": [
            (
                "broker/transport/transfer.c",
                "if (now_ms >= transfer->ask_at_ms) {",
                "if (now_ms >= transfer->ask_at_ms) { transfer->fetch.attempt++;",
            ),
            (
                "broker/transport/transfer.c",
                "transfer->moved_at_ms = now_ms; transfer->ask_at_ms = now_ms + REPEAT_MS;",
                "transfer->moved_at_ms = now_ms;",
            ),
        ],
        "send pieces outside the link's flow control": [
            (
                "broker/transport/fragment_budget.c",
                "in_flight < window && (in_flight < allowed || budget->earned >= size)",
                "true",
            ),
        ],
    },
    "chunk-outlasts-silence": {
        "take only whole messages for a sign of life": [
            ("broker/broker.c", "link_hear_bytes(link, event->connection, broker->now_ms);", ";"),
        ],
    },
    "joiner-is-outrun": {
        "let a joiner chase the others for ever": [
            ("broker/replica/catch_up.c", "if (job_goes_on &&", "if (false &&"),
        ],
    },
    "replica-is-damaged": {
        "commit without the fingerprints' approval": [
            ("coord/checkpoint/commit.c", "|| !drift_approves(coord, checkpoint.id)", "")
        ],
        "reload a damaged replica, and do not go back": [
            ("coord/integrity/drift.c", "&& step > checkpoints_saved_step(coord))", "&& false)")
        ],
        "go back to a live state": [
            (
                "coord/plan/recovery_point.c",
                "if (coord->job.record.corrupt_from != 0) return (struct state_version){0};",
                "",
            )
        ],
    },
    "weights-blow-up": {
        "go on with weights that are not finite": [
            ("worker/state/fingerprint.c", "check->fingerprint.not_finite = path;", ""),
        ],
        "fail without looking for the first bad step": [
            ("coord/integrity/rollback.c", "++rollback->not_finite <= MOST_NOT_FINITE", "false")
        ],
    },
    "replicas-round-unevenly": {
        "take rounding for damage": [
            (
                "coord/integrity/drift.c",
                "return fingerprint_damage(",
                "if (variant != other) return "
                "comparison->variants[variant].fingerprint->parts; return fingerprint_damage(",
            )
        ],
    },
    "last-holders-leave": {
        "count on a worker that has left the loop": [
            ("coord/policy/leavers.c", "!worker->liveness.away &&", ""),
        ],
        "leave without the save that the coordinator has asked for": [
            ("broker/checkpoint/exit_save.c", "session->saves.must_save = verdict->must_save;", ""),
        ],
    },
    "nodes-leave-without-coordinator": {
        "leave without a save": [
            (
                "broker/checkpoint/exit_save.c",
                "return broker->draining && !broker->last_reply->dismissed &&",
                "return false &&",
            ),
        ],
        "never commit what a node has saved by itself": [
            ("coord/checkpoint/reconcile.c", "import_take_durable(coord);", "")
        ],
    },
    "damaged-replica-leaves-unwatched": {
        "take either of two saves that differ": [
            ("coord/checkpoint/reconcile.c", "exit_saves_compare(coord);", "")
        ],
        "compare the files only in an exact job": [
            ("coord/checkpoint/exit_saves.c", "|| coord->job.record.rounds_alike))", "))")
        ],
    },
    "database-is-empty": {
        "turn the running nodes away": [
            ("coord/plan/takeover.c", "if (foreign && !is_blank(coord)) {", "if (foreign) {")
        ],
    },
    "database-is-empty-between-workers": {
        "commit checkpoints whose spec nobody knows": [
            ("coord/plan/takeover.c", "if (coord->job.record.spec.total_steps != 0) coord", "coord")
        ],
    },
    "last-holder-leaves-unwatched": {
        "end before every folder has been searched": [
            ("coord/plan/desertion.c", "!reconcile_may_find_more(coord) &&", "")
        ],
        "forget the spec with the last worker": [
            ("broker/lifecycle.c", "if (broker->supervision.admitted_hello != NULL)", "if (0)"),
        ],
    },
    "restart-during-exit-save": {
        "drop an exit save under a plan without a base": [
            (
                "broker/checkpoint/exit_save.c",
                "is_void = broker->plan->base.plan != 0 &&",
                "is_void =",
            ),
        ],
        "wait for no save before the first plan": [
            (
                "coord/checkpoint/commit.c",
                "if (coord->job.resume_from != 0 ||",
                "if (!coord->change.current.plan.number ||",
            )
        ],
    },
    "database-is-older": {
        "believe the database, though the nodes have a later plan": [
            ("coord/plan/takeover.c", "return plan > coord->takeover.known_plan ||", "return")
        ],
    },
    "database-is-older-than-folders": {
        "pass over checkpoints that are further than the database's": [
            (
                "coord/checkpoint/import.c",
                "own == NULL || id.state.step > own->id.state.step",
                "checkpoints_newest(coord) == NULL",
            )
        ],
        "keep an older database's checkpoints, though they are pruned": [
            (
                "coord/checkpoint/import.c",
                "if (placements_lack_a_share(coord, &record->checkpoints[i - 1]))",
                "if (0)",
            ),
        ],
    },
    "database-lacks-servers-plan": {
        "look only at the workers' states for a later plan": [
            (
                "coord/plan/takeover.c",
                "plan = heartbeat->server.commit_log.state.plan;",
                "plan = 0;",
            )
        ],
    },
    "checkpoint-is-gone": {
        "count on a checkpoint that is gone": [
            ("coord/checkpoint/placements.c", "|| !anyone_has_state(coord)", "|| true"),
        ],
        "wait for the next regular save": [
            (
                "coord/checkpoint/schedule.c",
                "checkpoints_newest(coord) != checkpoints_newest_whole(coord)",
                "false",
            ),
        ],
    },
    "stop-loses-steps": {
        "succeed after lost steps": [
            ("coord/plan/outcome.c", "if (!has_lost_steps(coord))", "if (true)")
        ],
    },
    "shared-dir-is-full-at-the-end": {
        "succeed without the shared dir's copy": [
            ("coord/plan/outcome.c", "if (!lacks_shared_dir(coord))", "if (true)")
        ],
    },
    "no-memory-for-last-save": {
        "end a worker that has no memory for a copy": [
            (
                "worker/loop/loop_state.c",
                "request->share != NULL) copy_if_possible(loop, state, request);",
                "request->share != NULL) return copy_if_possible(loop, state, request);",
            ),
            (
                "worker/loop/loop_state.c",
                "&share, &whole))) return true;",
                "&share, &whole))) return false;",
            ),
        ],
        "never try a skipped save again": [
            (
                "broker/checkpoint/save.c",
                "if (failure->id.save.plan == broker->plan->number)",
                "if (0)",
            ),
        ],
    },
    "no-memory-for-joiner": {
        "never try a copy for a joiner again": [
            (
                "broker/replica/donor.c",
                "broker->now_ms < broker->donor.failed_at_ms + NO_MEMORY_PAUSE_MS",
                "true",
            ),
        ],
    },
    "database-lacks-one-plan": {
        "take the lost database's saves for this run's": [
            ("coord/checkpoint/import.c", "coord->takeover.recorded_plan", "coord->job.record.plan")
        ],
    },
    "pause-after-stop": {
        "stop although commits came before the freeze": [
            ("coord/job/lifecycle.c", "coord->job.outcome = JOB_WAITING;", ";")
        ],
    },
    "every-disk-is-lost": {
        "keep no copy at the coordinator": [
            (
                "coord/checkpoint/replication.c",
                "order_copy(pass, target, share, archive, STORAGE_NODE);",
                ";",
            )
        ],
    },
    "archive-restarts": {
        "commit while the coordinator's copy is away": [
            (
                "coord/checkpoint/replication.c",
                "!target->committed && archive_is_expected(coord)",
                "0",
            )
        ],
        "give the coordinator's copy no time to come back": [
            ("coord/membership/archive.c", "ABSENCE_MS = 10000", "ABSENCE_MS = 0"),
        ],
    },
    "stop-after-going-back": {
        "fail a stop for steps that were lost long before": [
            ("coord/job/progress.c", "if (coord->job.head > coord->job.redoing_from)", "if (0)")
        ],
    },
    "last-async-worker-leaves": {
        "leave the servers without a save": [
            ("broker/ps/sequencer.c", "if (want->leaving)", "if (0)"),
        ],
    },
    "stop-without-workers": {
        "give up the servers' state after a minute": [
            ("coord/plan/mode_ps.c", "|| !coord->job.signalled", "")
        ],
    },
    "damage-follows-exit-save": {
        "give up a checkpoint that all replicas have loaded": [
            ("coord/checkpoint/exit_saves.c", "coord->job.record.checked_at < step", "0")
        ],
        "give up a checkpoint on which those who left agreed": [
            ("coord/checkpoint/import.c", "if (drift_leavers_agree(coord, state))", "if (0)"),
        ],
    },
    "worker-is-admitted-unasked": {
        "look for a spec only in a node's first report": [
            ("coord/plan/takeover.c", "(!takeover->closed && has_spec", "(is_first && has_spec")
        ],
    },
    "look-at-shared-dir-hangs": {
        "wait for ever for a look at the shared dir": [
            ("broker/checkpoint/storage.c", "mark->visibility = VISIBILITY_HUNG;", ""),
        ],
        "take a look that hangs for one that saw nothing": [
            ("coord/checkpoint/shared_dir.c", "if (visibility != VISIBILITY_HUNG)", ""),
        ],
    },
    "look-at-shared-dir-is-old": {
        "take an old look for a new one": [
            ("coord/checkpoint/shared_dir.c", "+ node->heartbeat->mark_age_ms", ""),
        ],
        "date a report by when it is read": [
            ("coord/checkpoint/shared_dir.c", "node->sent_at_ms >", "node->last_heartbeat_ms >"),
        ],
    },
    "damage-shows-twice": {
        "count each comparison against the worker": [
            (
                "coord/integrity/drift.c",
                "if (state.plan <= node->drift.outvoted_under[worker])",
                "if (0)",
            )
        ],
    },
    "repeats-are-lost-too": {
        "repeat at once after each loss": [
            ("broker/transport/loss_detection.c", "link_trips_ms(link, 1) + REPEAT_PAUSE_MS", "0"),
        ],
    },
    "further-connection-is-refused": {
        "wait for a connection that never comes": [
            (
                "broker/transport/connections.c",
                "link->has_given_up |= in_flight(link, index) > 0;",
                "",
            ),
        ],
    },
    "large-packets-are-dropped": {
        "take a link for alive while credit comes": [
            ("broker/transport/hearing.c", "link->main_lapses_ms + lapse_ms));", "0));"),
        ],
    },
    "main-connection-dies": {
        "keep a connection that the peer does not hear": [
            (
                "broker/transport/connections.c",
                "link->they_hear != 0 && index < LINK_CONNECTIONS",
                "false",
            ),
        ],
    },
    "leaver-cannot-reach-server": {
        "take a worker that waits to save for absent": [
            ("coord/plan/mode_ps.c", "worker->awaits_servers ||", ""),
        ],
    },
    "last-leaver-falls-silent": {
        "end the job while its last save may come back": [
            (
                "coord/plan/desertion.c",
                "if (may_return && node->heartbeat->workers_count > 0 &&",
                "if (0 &&",
            )
        ],
    },
    "async-workers-exit-in-the-loop": {
        "nobody is started to save the servers' state": [
            ("coord/plan/desertion.c", "mode_of_job(coord)->choose_saver(coord)", "0")
        ],
        "a worker that is started to save takes batches": [
            ("broker/ps/client.c", " || worker->process.only_saves", ""),
        ],
        "a killed saver is not started again": [
            ("broker/workers/supervisor.c", "event->exit != EXIT_KILLED ||\n", "true ||\n"),
        ],
    },
    "deserted-server-leaves-unwatched": {
        "only a coordinator has a saver started": [
            ("broker/ps/saver.c", "exit_save_is_forced(broker)", "false"),
        ],
    },
    "savers-fail": {
        "only one node tries to start a saver": [
            ("coord/plan/mode_ps.c", "MOST_SAVERS = 3", "MOST_SAVERS = 1"),
        ],
        "a saver may take for ever to start": [
            (
                "broker/workers/supervisor.c",
                "return process->only_saves && !process->was_admitted",
                "return false && !process->was_admitted",
            ),
        ],
    },
    "leavers-in-doubt-exit-cleanly": {
        "go back before the exit status of a leaver in doubt is known": [
            ("coord/plan/recovery_point.c", "awaits_exit(coord, base->version)", "false")
        ],
    },
    "leaver-in-doubt-crashes": {
        "save a withheld copy whatever the exit status": [
            ("broker/broker.c", "event->exit == EXIT_CLEAN", "true"),
        ],
    },
    "worker-asks-at-a-resume": {
        "take a job for a new one once it has a spec, though its checkpoints are unknown": [
            ("coord/policy/admission.c", "if (!beginning.has_begun)", "if (!beginning.is_fixed)"),
        ],
    },
    "nodes-share-a-bucket": {
        "commit without waiting for an upload": [
            ("coord/checkpoint/replication.c", "adopts || held->upload == UPLOAD_UNDER_WAY", "0"),
        ],
    },
    "upload-is-cut-short": {
        "wait for an upload whose service has died": [
            (
                "broker/checkpoint/storage.c",
                "end_request(broker, &request, NULL);",
                "(void)request;",
            ),
        ],
    },
    "exporter-is-lost": {
        "pass for a success without the work that one worker had to finish": [
            ("coord/plan/outcome.c", "node->heartbeat->workers[i].must_finish", "false"),
        ],
    },
    "ended-job-starts-again": {
        "train on after the program has ended the job": [
            ("coord/plan/early_end.c", "record_set_early_end(coord, end);", "(void)end;"),
        ],
    },
    "job-ends-unwatched": {
        "forget the end that an exit save has recorded": [
            ("coord/job/resume.c", "end.cause != NOT_ENDED && !coord->job.is_extended", "0"),
        ],
    },
    "database-has-removed-checkpoint": {
        "wait for a checkpoint that an outdated database names": [
            ("coord/checkpoint/import.c", "return coord->takeover.took_job;", "return false;"),
        ],
    },
    "paused-job-starts-again": {
        "take a pause for the end": [
            ("broker/broker.c", "|= message->stop.final;", "= true;"),
        ],
    },
    "changed-job-starts-again": {
        "resume whatever the description": [
            ("coord/job/resume.c", "changes.items_count == 0 && !changes_bits", "!changes_bits"),
        ],
    },
    "workers-differ-at-start": {
        "admit a worker by its spec alone": [
            ("broker/workers/session.c", "|| !is_accepted(broker, worker)", ""),
        ],
    },
    "every-worker-has-a-typo": {
        "restart a worker before the others have failed too": [
            ("broker/workers/supervisor.c", "!is_held(broker, process) &&", ""),
        ],
    },
    "two-stops-cross": {
        "a stop that an operator has begun is not planned again": [
            ("coord/plan/triggers.c", "coord->job.stop_at != plan->asked_stop_at", "false")
        ],
    },
    "program-fails-the-job": {
        "commit a save after the program has failed the job": [
            (
                "coord/job/lifecycle.c",
                "coord->job.disowned |= text_is_set(heartbeat->failure);",
                "",
            ),
        ],
    },
    "slow-leader-reports": {
        "lend the leader's call to whoever asks first": [
            ("coord/policy/maps.c", ".on_leader = ask->on_leader", ".on_leader = false")
        ],
        "count a map with a name like any other": [
            ("worker/loop/loop_map.c", "next_key(loop, order.name)", "next_key(loop, 0)")
        ],
    },
    "leader-dies-in-its-report": {
        "lend a lost leader's call before it has a successor": [
            (
                "coord/policy/maps.c",
                "lost ? !is_leaders(map, lease)",
                "lost ? lease->holder.incarnation",
            )
        ],
    },
    "leader-freezes-before-its-report": {
        "hold a call for the leader without a deadline": [
            ("coord/policy/maps.c", "(is_there ? lenience : 1)", "1000 * lenience")
        ],
    },
    "node-with-objects-falls-silent": {
        "keep waiting for an object that cannot be fetched": [
            (
                "broker/replica/objects.c",
                "transfer->state <= TRANSFER_RUNNING",
                "transfer->state != TRANSFER_DONE",
            )
        ],
    },
    "objects-lie-behind-a-broken-link": {
        "give a broken link more time for each object": [
            (
                "broker/replica/objects.c",
                " || link_broken_ms(link, broker->now_ms) >= SILENCE_MS",
                "",
            )
        ],
    },
    "all-leave-together": {
        "let every worker lead that leaves last": [
            ("coord/policy/leavers.c", "(has_it || is_vacant) &&", ""),
        ],
    },
}
