; Runs a table of steps on a pool of threads, without returning to Python in between.
;
; A step's tasks are cut into chunks, and each thread owns a run of them, so that it streams through adjacent memory.
; A thread that has finished its own takes what others have not started. Chunks are claimed several at a time while
; many are left, and singly at the end, so that fast and slow cores finish together. A step is over when its chunks are
; done, not when every thread has arrived, so a thread that is asleep or descheduled holds nobody up.
;
; Threads form groups of GROUP, so that no line is busy with more than a few. A finished thread counts its chunks in
; their owner's group. The last in a group adds them all to the total, and the last of all tells each group, whose
; threads poll a line of their own. A lone group counts directly on the line that it polls.
;
; The pool is an array of 128-byte lines; pool.py names the words that Python sets.
;   line 0   the job's threads, yield function, sleep function, threads that a coming job wants, profiling, step table,
;            step count, first step's number
;   line 1   the total of the job's chunks that are done
; and then for each group
;   a line that it polls: that total as of the last whole step, and the open job (0 if none)
;   a line of counts: its chunks of this step that are done, and its workers inside the job
;   a cursor for each thread: a step's number << 16 | how many of that thread's chunks are taken
; Step numbers only grow, so cursors are never reset.

%line = type [16 x i64]
%step = type { ptr, ptr, i64, i64 } ; kernel, its words, tasks, clock ticks spent
%group = type { %line, %line, [GROUP x %line] }

declare void @PAUSE(PAUSE_TYPE)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.readcyclecounter() ; rdtsc or cntvct_el0: any program may read them, and their rates are constant

define internal i64 @setting(ptr %pool, i64 %word) alwaysinline {
  %at = getelementptr i64, ptr %pool, i64 %word
  %value = load atomic i64, ptr %at seq_cst, align 8
  ret i64 %value
}

define internal void @set(ptr %pool, i64 %word, i64 %value) alwaysinline {
  %at = getelementptr i64, ptr %pool, i64 %word
  store atomic i64 %value, ptr %at seq_cst, align 8
  ret void
}

; A word of the group that a thread is in.
define internal ptr @in_group(ptr %pool, i64 %thread, i64 %word) alwaysinline {
  %groups = getelementptr %line, ptr %pool, i64 2
  %index = udiv i64 %thread, GROUP
  %group = getelementptr %group, ptr %groups, i64 %index
  %at = getelementptr i64, ptr %group, i64 %word
  ret ptr %at
}

define internal void @tell_groups(ptr %pool, i64 %threads, i64 %word, i64 %value) alwaysinline {
entry:
  br label %tell
tell:
  %thread = phi i64 [ 0, %entry ], [ %next, %tell ]
  %at = call ptr @in_group(ptr %pool, i64 %thread, i64 %word)
  store atomic i64 %value, ptr %at release, align 8
  %next = add i64 %thread, GROUP
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %tell, label %end
end:
  ret void
}

; One turn of a waiting loop. Now and then it offers the core, in case the awaited thread needs it, and once the wait is
; long it sleeps at each turn. A worker steps out of the job meanwhile, so that the job can end without it: `me` is its
; number, or 0 for a thread that need not.
define internal i64 @wait(ptr %pool, i64 %turns, i64 %me) alwaysinline {
entry:
  call void @PAUSE(PAUSE_ARGUMENT)
  %next = add i64 %turns, 1
  %low = urem i64 %next, TURNS_BEFORE_YIELD
  %due = icmp eq i64 %low, 0
  %long = icmp ugt i64 %next, TURNS_BEFORE_SLEEP
  %offer = or i1 %due, %long
  br i1 %offer, label %yield, label %end
yield:
  %word = select i1 %long, i64 2, i64 1
  %address = call i64 @setting(ptr %pool, i64 %word)
  %function = inttoptr i64 %address to ptr
  %worker = icmp ne i64 %me, 0
  br i1 %worker, label %outside, label %plain
outside:
  %inside = call ptr @in_group(ptr %pool, i64 %me, i64 17)
  atomicrmw sub ptr %inside, i64 1 seq_cst
  call void %function(i32 NAP_MICROSECONDS)
  atomicrmw add ptr %inside, i64 1 seq_cst
  br label %end
plain:
  call void %function(i32 NAP_MICROSECONDS)
  br label %end
end:
  ret i64 %next
}

; Where part `index` of `parts` starts, among `total` things.
define internal i64 @boundary(i64 %index, i64 %parts, i64 %total) alwaysinline {
  %scaled = mul i64 %index, %total
  %plus = add i64 %scaled, %parts
  %up = sub i64 %plus, 1
  %start = udiv i64 %up, %parts
  ret i64 %start
}

; Counts some of a thread's chunks as done. The step is over when the total reaches `goal`.
define internal void @count(ptr %pool, i64 %threads, i64 %owner, i64 %chunks, i64 %goal, i64 %ran) alwaysinline {
entry:
  %lone = icmp ule i64 %threads, GROUP
  br i1 %lone, label %directly, label %group
directly:
  %polled = call ptr @in_group(ptr %pool, i64 0, i64 0)
  atomicrmw add ptr %polled, i64 %ran release
  br label %end
group:
  %place = urem i64 %owner, GROUP
  %head = sub i64 %owner, %place
  %beyond = add i64 %head, GROUP
  %tail = call i64 @llvm.umin.i64(i64 %beyond, i64 %threads)
  %from = call i64 @boundary(i64 %head, i64 %threads, i64 %chunks)
  %to = call i64 @boundary(i64 %tail, i64 %threads, i64 %chunks)
  %share = sub i64 %to, %from
  %counted = call ptr @in_group(ptr %pool, i64 %owner, i64 16)
  %before = atomicrmw add ptr %counted, i64 %ran acq_rel
  %after = add i64 %before, %ran
  %whole = icmp eq i64 %after, %share
  br i1 %whole, label %all, label %end
all:
  store atomic i64 0, ptr %counted monotonic, align 8
  %total = getelementptr %line, ptr %pool, i64 1
  %total.before = atomicrmw add ptr %total, i64 %share acq_rel
  %total.after = add i64 %total.before, %share
  %over = icmp eq i64 %total.after, %goal
  br i1 %over, label %tell, label %end
tell:
  call void @tell_groups(ptr %pool, i64 %threads, i64 0, i64 %goal)
  br label %end
end:
  ret void
}

; Whose chunks a waiting thread looks at on this turn; `threads` or more for nobody's. It visits its own group, then the
; thread at its place in each other group, and only after a long wait everyone.
define internal i64 @victim(i64 %me, i64 %threads, i64 %turns) alwaysinline {
entry:
  %place = urem i64 %me, GROUP
  %head = sub i64 %me, %place
  %rest = sub i64 %threads, %head
  %size = call i64 @llvm.umin.i64(i64 %rest, i64 GROUP)
  %visit = sub i64 %turns, PATIENCE
  %is.near = icmp ult i64 %visit, %size
  br i1 %is.near, label %near, label %further
near:
  %along = add i64 %place, %visit
  %wrapped = urem i64 %along, %size
  %neighbour = add i64 %head, %wrapped
  ret i64 %neighbour
further:
  %last = sub i64 %threads, 1
  %others = udiv i64 %last, GROUP
  %hop = sub i64 %visit, %size
  %is.across = icmp ult i64 %hop, %others
  br i1 %is.across, label %across, label %sweep
across:
  %groups = add i64 %others, 1
  %places = mul i64 %groups, GROUP
  %hops = add i64 %hop, 1
  %stride = mul i64 %hops, GROUP
  %ahead = add i64 %me, %stride
  %counterpart = urem i64 %ahead, %places
  ret i64 %counterpart
sweep:
  %anyone = sub i64 %turns, LONG_WAIT
  ret i64 %anyone
}

; Runs what is left of one thread's chunks of a step, and counts them as done.
define internal void @drain(
  ptr %pool, i64 %threads, i64 %owner, ptr %step, i64 %number, i64 %chunks, i64 %goal, ptr %scratch
) {
entry:
  %after = add i64 %owner, 1
  %first = call i64 @boundary(i64 %owner, i64 %threads, i64 %chunks)
  %end = call i64 @boundary(i64 %after, i64 %threads, i64 %chunks)
  %own = sub i64 %end, %first
  %eighth = udiv i64 %own, 8
  %cursors = call ptr @in_group(ptr %pool, i64 %owner, i64 32)
  %place = urem i64 %owner, GROUP
  %cursor = getelementptr %line, ptr %cursors, i64 %place
  %fresh = shl i64 %number, 16
  %kernel = load ptr, ptr %step
  %words.at = getelementptr %step, ptr %step, i64 0, i32 1
  %words = load ptr, ptr %words.at
  %tasks.at = getelementptr %step, ptr %step, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  br label %look
look:
  %ran = phi i64 [ 0, %entry ], [ %ran, %claim ], [ %ran.more, %run ]
  %seen = load atomic i64, ptr %cursor monotonic, align 8
  %stale = icmp ult i64 %seen, %fresh
  %state = select i1 %stale, i64 %fresh, i64 %seen
  %taken = sub i64 %state, %fresh ; huge if the cursor has moved on to a later step
  %chunk = add i64 %first, %taken
  %left = icmp ult i64 %chunk, %end
  br i1 %left, label %claim, label %finish
claim:
  %rest = sub i64 %end, %chunk
  %third = udiv i64 %rest, 3
  %capped = call i64 @llvm.umin.i64(i64 %third, i64 %eighth)
  %several = call i64 @llvm.umax.i64(i64 %capped, i64 1)
  %claimed = add i64 %state, %several
  %swap = cmpxchg ptr %cursor, i64 %seen, i64 %claimed monotonic monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %following = add i64 %chunk, %several
  %from = call i64 @boundary(i64 %chunk, i64 %chunks, i64 %tasks)
  %to = call i64 @boundary(i64 %following, i64 %chunks, i64 %tasks)
  call void %kernel(ptr %words, i64 %from, i64 %to, ptr %scratch)
  %ran.more = add i64 %ran, %several
  br label %look
finish:
  %any = icmp ne i64 %ran, 0
  br i1 %any, label %count, label %leave
count:
  call void @count(ptr %pool, i64 %threads, i64 %owner, i64 %chunks, i64 %goal, i64 %ran)
  br label %leave
leave:
  ret void
}

; Takes part in each step of the open job.
define internal void @work(ptr %pool, i64 %me, i64 %threads, ptr %scratch, i1 %profile) {
entry:
  %address = call i64 @setting(ptr %pool, i64 5)
  %table = inttoptr i64 %address to ptr
  %steps = call i64 @setting(ptr %pool, i64 6)
  %first = call i64 @setting(ptr %pool, i64 7)
  %most = mul i64 %threads, CHUNKS_PER_THREAD
  %polled = call ptr @in_group(ptr %pool, i64 %me, i64 0)
  %total = getelementptr %line, ptr %pool, i64 1
  br i1 %profile, label %clock, label %next
clock:
  %start = call i64 @llvm.readcyclecounter()
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ 0, %clock ], [ %index.next, %over ], [ %index.next, %stamp ]
  %goal.last = phi i64 [ 0, %entry ], [ 0, %clock ], [ %goal, %over ], [ %goal, %stamp ]
  %then = phi i64 [ 0, %entry ], [ %start, %clock ], [ %then, %over ], [ %now, %stamp ]
  %more = icmp ult i64 %index, %steps
  br i1 %more, label %begin, label %leave
begin:
  %step = getelementptr %step, ptr %table, i64 %index
  %tasks.at = getelementptr %step, ptr %step, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %chunks = call i64 @llvm.umin.i64(i64 %tasks, i64 %most)
  %goal = add i64 %goal.last, %chunks
  %number = add i64 %first, %index
  br label %take
take:
  %owner = phi i64 [ %me, %begin ], [ %victim, %stay ]
  %turns.taking = phi i64 [ 0, %begin ], [ %turns.next, %stay ]
  call void @drain(ptr %pool, i64 %threads, i64 %owner, ptr %step, i64 %number, i64 %chunks, i64 %goal, ptr %scratch)
  br label %check
check:
  %turns = phi i64 [ %turns.taking, %take ], [ %turns.next, %stay ]
  ; The thread that tells the groups may be descheduled, and then tell them late, so a long wait reads the total too.
  %coming = add i64 %turns, 1
  %phase = urem i64 %coming, LONG_WAIT
  %doubt = icmp eq i64 %phase, 0
  %source = select i1 %doubt, ptr %total, ptr %polled
  %count = load atomic i64, ptr %source acquire, align 8
  %complete = icmp uge i64 %count, %goal
  br i1 %complete, label %over, label %idle
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i64 %me)
  %job = call i64 @setting(ptr %polled, i64 1)
  %open = icmp eq i64 %job, %first
  br i1 %open, label %stay, label %leave
stay:
  %victim = call i64 @victim(i64 %me, i64 %threads, i64 %turns.next)
  %somebody = icmp ult i64 %victim, %threads
  br i1 %somebody, label %take, label %check
over:
  %index.next = add i64 %index, 1
  br i1 %profile, label %stamp, label %next
stamp:
  %now = call i64 @llvm.readcyclecounter()
  %spent = sub i64 %now, %then
  %ticks.at = getelementptr %step, ptr %step, i64 0, i32 3
  %ticks = load i64, ptr %ticks.at
  %ticks.more = add i64 %ticks, %spent
  store i64 %ticks.more, ptr %ticks.at
  br label %next
leave:
  ret void
}

; The calling thread opens a job, works on it, and waits until every worker has left it.
define void @ggjit_run(ptr %pool, i64 %table, i64 %steps, ptr %scratch) nounwind {
entry:
  %threads = call i64 @setting(ptr %pool, i64 0)
  %job = call i64 @setting(ptr %pool, i64 7) ; a job is named by its first step's number
  %profiling = call i64 @setting(ptr %pool, i64 4)
  %profile = icmp ne i64 %profiling, 0
  call void @set(ptr %pool, i64 5, i64 %table)
  call void @set(ptr %pool, i64 6, i64 %steps)
  call void @set(ptr %pool, i64 16, i64 0)
  call void @tell_groups(ptr %pool, i64 %threads, i64 0, i64 0)
  call void @tell_groups(ptr %pool, i64 %threads, i64 1, i64 %job)
  call void @work(ptr %pool, i64 0, i64 %threads, ptr %scratch, i1 %profile)
  call void @tell_groups(ptr %pool, i64 %threads, i64 1, i64 0)
  fence seq_cst ; a worker that steps in either is counted below, or sees that the job is closed
  br label %check
check:
  %thread = phi i64 [ 0, %entry ], [ %thread, %idle ], [ %thread.next, %empty ]
  %turns = phi i64 [ 0, %entry ], [ %turns.next, %idle ], [ %turns, %empty ]
  %inside.at = call ptr @in_group(ptr %pool, i64 %thread, i64 17)
  %inside = load atomic i64, ptr %inside.at seq_cst, align 8
  %nobody = icmp eq i64 %inside, 0
  br i1 %nobody, label %empty, label %idle
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i64 0)
  br label %check
empty:
  %thread.next = add i64 %thread, GROUP
  %more = icmp ult i64 %thread.next, %threads
  br i1 %more, label %check, label %leave
leave:
  %job.next = add i64 %job, %steps
  call void @set(ptr %pool, i64 7, i64 %job.next)
  ret void
}

; A worker joins each job that opens. It returns to Python to sleep once none has come for a while, or one has come
; that is for fewer threads.
define void @ggjit_serve(ptr %pool, i64 %me, ptr %scratch) nounwind {
entry:
  %polled = call ptr @in_group(ptr %pool, i64 %me, i64 0)
  %inside = call ptr @in_group(ptr %pool, i64 %me, i64 17)
  br label %look
look:
  %last = phi i64 [ 0, %entry ], [ %last, %idle ], [ %last, %impatient ], [ %job, %part ]
  %turns = phi i64 [ 0, %entry ], [ %turns.next, %idle ], [ %turns.next, %impatient ], [ 0, %part ]
  %job = call i64 @setting(ptr %polled, i64 1)
  %new = icmp ugt i64 %job, %last
  br i1 %new, label %enter, label %idle
enter:
  atomicrmw add ptr %inside, i64 1 seq_cst
  %still = call i64 @setting(ptr %polled, i64 1)
  %threads = call i64 @setting(ptr %pool, i64 0)
  %open = icmp eq i64 %still, %job
  %wanted = icmp ult i64 %me, %threads
  %joins = and i1 %open, %wanted
  br i1 %joins, label %join, label %part
join:
  call void @work(ptr %pool, i64 %me, i64 %threads, ptr %scratch, i1 false)
  br label %part
part:
  atomicrmw sub ptr %inside, i64 1 seq_cst
  br i1 %wanted, label %look, label %leave
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i64 0)
  %patient = icmp ult i64 %turns.next, TURNS_BEFORE_SLEEP
  br i1 %patient, label %look, label %impatient
impatient:
  %coming = call i64 @setting(ptr %pool, i64 3)
  %expected = icmp ult i64 %me, %coming
  br i1 %expected, label %look, label %leave
leave:
  ret void
}
