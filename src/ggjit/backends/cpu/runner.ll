; Runs a table of steps on a pool of threads, without returning to Python in between.
;
; A step's tasks are cut into chunks, and each thread owns a run of them, so that it streams through adjacent memory.
; A thread that has finished its own takes what others have not started. Chunks are claimed several at a time while
; many are left, and singly at the end, so that fast and slow cores finish together. A step is over when its chunks are
; done, not when every thread has arrived, so a thread that is asleep or descheduled holds nobody up.
;
; The pool is an array of 128-byte lines; pool.py names the words that Python sets.
;   line 0   threads, yield function, "a job is coming", open job (0 if none), step table, step count, first step's
;            number, chunks done before the job, profiling, sleep function
;   line 1   workers inside the job
;   line 2   chunks done, ever
;   line 3+  a cursor for each thread: a step's number << 16 | how many of that thread's chunks are taken
; Step numbers and the count of chunks only grow, so nothing is reset between steps or jobs.

%line = type [16 x i64]
%step = type { ptr, ptr, i64, i64 } ; kernel, its words, tasks, clock ticks spent

declare void @PAUSE(PAUSE_TYPE)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.readcyclecounter()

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

; One turn of a waiting loop. Now and then it offers the core, in case the awaited thread needs it, and once the wait is
; long it sleeps at each turn. A worker steps out of the job meanwhile, so that the job can end without it.
define internal i64 @wait(ptr %pool, i64 %turns, i1 %worker) alwaysinline {
entry:
  call void @PAUSE(PAUSE_ARGUMENT)
  %next = add i64 %turns, 1
  %low = urem i64 %next, TURNS_BEFORE_YIELD
  %due = icmp eq i64 %low, 0
  %long = icmp ugt i64 %next, TURNS_BEFORE_SLEEP
  %offer = or i1 %due, %long
  br i1 %offer, label %yield, label %end
yield:
  %word = select i1 %long, i64 9, i64 1
  %address = call i64 @setting(ptr %pool, i64 %word)
  %function = inttoptr i64 %address to ptr
  br i1 %worker, label %outside, label %plain
outside:
  %inside = getelementptr %line, ptr %pool, i64 1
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

; Runs what is left of one thread's chunks of a step, and counts them as done.
define internal void @drain(ptr %pool, i64 %threads, i64 %owner, ptr %step, i64 %number, i64 %chunks, ptr %scratch) {
entry:
  %after = add i64 %owner, 1
  %first = call i64 @boundary(i64 %owner, i64 %threads, i64 %chunks)
  %end = call i64 @boundary(i64 %after, i64 %threads, i64 %chunks)
  %own = sub i64 %end, %first
  %eighth = udiv i64 %own, 8
  %line = add i64 %owner, 3
  %cursor = getelementptr %line, ptr %pool, i64 %line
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
  %done = getelementptr %line, ptr %pool, i64 2
  atomicrmw add ptr %done, i64 %ran release
  br label %leave
leave:
  ret void
}

; Takes part in each step of the open job. The caller of a job gets the count of chunks done, ever, at its end.
define internal i64 @work(ptr %pool, i64 %me, ptr %scratch, i1 %profile) {
entry:
  %threads = call i64 @setting(ptr %pool, i64 0)
  %address = call i64 @setting(ptr %pool, i64 4)
  %table = inttoptr i64 %address to ptr
  %steps = call i64 @setting(ptr %pool, i64 5)
  %first = call i64 @setting(ptr %pool, i64 6)
  %before = call i64 @setting(ptr %pool, i64 7)
  %worker = icmp ne i64 %me, 0
  %most = mul i64 %threads, CHUNKS_PER_THREAD
  %done = getelementptr %line, ptr %pool, i64 2
  br label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %over ]
  %goal.last = phi i64 [ %before, %entry ], [ %goal, %over ]
  %more = icmp ult i64 %index, %steps
  br i1 %more, label %begin, label %leave
begin:
  %step = getelementptr %step, ptr %table, i64 %index
  %tasks.at = getelementptr %step, ptr %step, i64 0, i32 2
  %ticks = getelementptr %step, ptr %step, i64 0, i32 3
  %tasks = load i64, ptr %tasks.at
  %chunks = call i64 @llvm.umin.i64(i64 %tasks, i64 %most)
  %goal = add i64 %goal.last, %chunks
  %number = add i64 %first, %index
  call void @stamp(i1 %profile, ptr %ticks, i64 -1)
  call void @drain(ptr %pool, i64 %threads, i64 %me, ptr %step, i64 %number, i64 %chunks, ptr %scratch)
  br label %check
check:
  %turns = phi i64 [ 0, %begin ], [ %turns.next, %stay ], [ %turns.next, %steal ]
  %count = load atomic i64, ptr %done acquire, align 8
  %complete = icmp uge i64 %count, %goal
  br i1 %complete, label %over, label %idle
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i1 %worker)
  %job = call i64 @setting(ptr %pool, i64 3)
  %open = icmp eq i64 %job, %first
  br i1 %open, label %stay, label %leave
stay:
  %distance = sub i64 %turns.next, PATIENCE
  %unvisited = icmp ult i64 %distance, %threads
  br i1 %unvisited, label %steal, label %check
steal:
  %ahead = add i64 %me, %distance
  %owner = urem i64 %ahead, %threads
  call void @drain(ptr %pool, i64 %threads, i64 %owner, ptr %step, i64 %number, i64 %chunks, ptr %scratch)
  br label %check
over:
  call void @stamp(i1 %profile, ptr %ticks, i64 1)
  %index.next = add i64 %index, 1
  br label %next
leave:
  ret i64 %goal.last
}

define internal void @stamp(i1 %profile, ptr %ticks, i64 %sign) alwaysinline {
  br i1 %profile, label %read, label %end
read:
  %now = call i64 @llvm.readcyclecounter()
  %signed = mul i64 %now, %sign
  atomicrmw add ptr %ticks, i64 %signed monotonic
  br label %end
end:
  ret void
}

; The calling thread opens a job, works on it, and waits until every worker has left it.
define void @ggjit_run(ptr %pool, i64 %table, i64 %steps, ptr %scratch) nounwind {
entry:
  %job = call i64 @setting(ptr %pool, i64 6) ; a job is named by its first step's number
  %profiling = call i64 @setting(ptr %pool, i64 8)
  %profile = icmp ne i64 %profiling, 0
  call void @set(ptr %pool, i64 4, i64 %table)
  call void @set(ptr %pool, i64 5, i64 %steps)
  call void @set(ptr %pool, i64 3, i64 %job)
  %done = call i64 @work(ptr %pool, i64 0, ptr %scratch, i1 %profile)
  call void @set(ptr %pool, i64 3, i64 0)
  br label %check
check:
  %turns = phi i64 [ 0, %entry ], [ %turns.next, %idle ]
  %inside = call i64 @setting(ptr %pool, i64 16)
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %leave, label %idle
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i1 false)
  br label %check
leave:
  %job.next = add i64 %job, %steps
  call void @set(ptr %pool, i64 6, i64 %job.next)
  call void @set(ptr %pool, i64 7, i64 %done)
  ret void
}

; A worker joins each job that opens, and returns to Python to sleep once none has come for a while.
define void @ggjit_serve(ptr %pool, i64 %me, ptr %scratch) nounwind {
entry:
  %inside = getelementptr %line, ptr %pool, i64 1
  br label %look
look:
  %last = phi i64 [ 0, %entry ], [ %last, %idle ], [ %job, %part ]
  %turns = phi i64 [ 0, %entry ], [ %turns.next, %idle ], [ 0, %part ]
  %job = call i64 @setting(ptr %pool, i64 3)
  %new = icmp ugt i64 %job, %last
  br i1 %new, label %enter, label %idle
enter:
  atomicrmw add ptr %inside, i64 1 seq_cst
  %still = call i64 @setting(ptr %pool, i64 3)
  %open = icmp eq i64 %still, %job
  br i1 %open, label %join, label %part
join:
  call i64 @work(ptr %pool, i64 %me, ptr %scratch, i1 false)
  br label %part
part:
  atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %look
idle:
  %turns.next = call i64 @wait(ptr %pool, i64 %turns, i1 false)
  %coming = call i64 @setting(ptr %pool, i64 2)
  %expected = icmp ne i64 %coming, 0
  %patient = icmp ult i64 %turns.next, TURNS_BEFORE_SLEEP
  %stay = or i1 %expected, %patient
  br i1 %stay, label %look, label %leave
leave:
  ret void
}
