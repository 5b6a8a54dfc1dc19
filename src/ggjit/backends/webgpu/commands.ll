; The parts of a submission that do not run in Python.

%dispatch = type { ptr, ptr, i64, i64, i64 }  ; a pipeline, its bind group, and the grid

; Encodes at least one dispatch into a compute pass, through wgpu-native's three functions.
define void @ggjit_encode(ptr %set_pipeline, ptr %set_group, ptr %launch, ptr %pass, ptr %dispatches, i64 %count) {
entry:
  br label %each
each:
  %n = phi i64 [0, %entry], [%next, %each]
  %at = getelementptr %dispatch, ptr %dispatches, i64 %n
  %row = load %dispatch, ptr %at
  %pipeline = extractvalue %dispatch %row, 0
  %group = extractvalue %dispatch %row, 1
  %x64 = extractvalue %dispatch %row, 2
  %y64 = extractvalue %dispatch %row, 3
  %z64 = extractvalue %dispatch %row, 4
  %x = trunc i64 %x64 to i32
  %y = trunc i64 %y64 to i32
  %z = trunc i64 %z64 to i32
  call void %set_pipeline(ptr %pass, ptr %pipeline)
  call void %set_group(ptr %pass, i32 0, ptr %group, i64 0, ptr null)
  call void %launch(ptr %pass, i32 %x, i32 %y, i32 %z)
  %next = add i64 %n, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}

; A WGPUBufferMapCallback that stores its status. One in Python would swallow Ctrl-C.
; The message takes two registers, but one on x64 Windows, so the fourth is either userdata: both must be the same.
define void @ggjit_mapped(i32 %status, ptr %second, ptr %third, ptr %result) {
  store i32 %status, ptr %result
  ret void
}
