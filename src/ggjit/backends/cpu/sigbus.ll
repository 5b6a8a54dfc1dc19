; A handler for SIGBUS, which Linux sends to a thread that reads a mapped page that its file no longer has.
;
; If the page is in a listed mapping, all of that mapping becomes zeros and is marked, and the read goes on. Any other
; signal goes to whoever had it before. sigbus.py fills in the list:
;   words 0 to 3   how many entries have been used, and the addresses of mmap, sigaction and raise
;   words 4 to 31  the earlier struct sigaction
;   then           for each entry: its start, its size (0 if it is free), and its mark

@list = internal global ptr null

define void @ggjit_bus_list(ptr %list) nounwind {
  store volatile ptr %list, ptr @list
  ret void
}

define internal ptr @function(ptr %list, i64 %word) alwaysinline {
  %at = getelementptr i64, ptr %list, i64 %word
  %function = load ptr, ptr %at
  ret ptr %function
}

define void @ggjit_bus(i32 %signal, ptr %info, ptr %context) nounwind {
entry:
  %list = load volatile ptr, ptr @list
  %entries = getelementptr i64, ptr %list, i64 32
  %used = load volatile i64, ptr %list
  %code.at = getelementptr i8, ptr %info, i64 8
  %code = load i32, ptr %code.at
  %address.at = getelementptr i8, ptr %info, i64 16
  %address = load i64, ptr %address.at
  %sent = icmp sle i32 %code, 0 ; by a process, and not for a read
  br i1 %sent, label %foreign, label %next
next:
  %index = phi i64 [ 0, %entry ], [ %index.next, %look ]
  %more = icmp ult i64 %index, %used
  br i1 %more, label %look, label %foreign
look:
  %start.at = getelementptr [3 x i64], ptr %entries, i64 %index, i64 0
  %size.at = getelementptr [3 x i64], ptr %entries, i64 %index, i64 1
  %size = load atomic i64, ptr %size.at acquire, align 8
  %start = load volatile i64, ptr %start.at
  %offset = sub i64 %address, %start
  %inside = icmp ult i64 %offset, %size
  %index.next = add i64 %index, 1
  br i1 %inside, label %ours, label %next
ours:
  %mark = getelementptr [3 x i64], ptr %entries, i64 %index, i64 2
  store atomic i64 1, ptr %mark seq_cst, align 8
  %mmap = call ptr @function(ptr %list, i64 1)
  ; PROT_READ, and MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS
  %zeros = call i64 %mmap(i64 %start, i64 %size, i32 1, i32 50, i32 -1, i64 0)
  %mapped = icmp eq i64 %zeros, %start
  br i1 %mapped, label %leave, label %foreign
foreign:
  %sigaction = call ptr @function(ptr %list, i64 2)
  %earlier = getelementptr i64, ptr %list, i64 4
  call i32 %sigaction(i32 %signal, ptr %earlier, ptr null)
  br i1 %sent, label %again, label %leave ; a read faults again by itself
again:
  %raise = call ptr @function(ptr %list, i64 3)
  call i32 %raise(i32 %signal)
  br label %leave
leave:
  ret void
}
