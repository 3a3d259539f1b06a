//! Programs that must not compile. Rustdoc runs them, through a module in `src/lib.rs`.
//!
//! Stable rustdoc does not check error codes, so each case is built twice: once as it is wrong, and
//! once put right, which shows that nothing else is amiss.

/// A case whose two versions differ in what stands before the same `line`.
macro_rules! refused {
    ($name:ident, $code:literal, wrong: $wrong:literal, right: $right:literal, $line:literal) => {
        #[doc = refused!(@block concat!("compile_fail,", $code), $wrong, $line)]
        #[doc = refused!(@block "no_run", $right, $line)]
        struct $name;
    };
    (@block $mode:expr, $before:literal, $line:literal) => {
        concat!(
            "```",
            $mode,
            "\n",
            "use farside::*;\n",
            "fn case(context: Context, endpoint: Endpoint, remote: RemoteRegion) -> Result<()> {\n",
            $before,
            "\n",
            $line,
            "\n",
            "Ok(()) }\n```",
        )
    };
}

refused!(
    ASourceInFlightCannotBeWritten, "E0382",
    wrong: "let mut data = vec![0u8; 8]; let put = remote.start_put(0, data);",
    right: "let mut data = vec![0u8; 8]; let mut data = remote.start_put(0, data).wait()?;",
    "data[0] = 1;"
);

refused!(
    ASinkInFlightCannotBeRead, "E0382",
    wrong: "let buf = context.buf(8)?; let get = remote.start_get(0, buf);",
    right: "let buf = context.buf(8)?; let buf = remote.start_get(0, buf).wait()?;",
    "let first = buf[0];"
);

refused!(
    AViewCannotOutlastTheStartOfAReceive, "E0505",
    wrong: "let buf = context.buf(8)?; let view = &buf[..];",
    right: "let buf = context.buf(8)?; let view = buf[..].to_vec();",
    "let receive = endpoint.start_recv(1, buf); let first = view[0];"
);

refused!(
    AStartedOperationCannotBorrow, "E0597",
    wrong: "let local = [0u8; 8]; let data = &local[..];",
    right: "static LASTING: [u8; 8] = [0; 8]; let data = &LASTING[..];",
    "std::mem::forget(endpoint.start_send(1, data));"
);

refused!(
    AnArrayThatWouldMoveCannotBeInFlight, "E0277",
    wrong: "let buffer = [0u8; 8];",
    right: "let buffer = vec![0u8; 8];",
    "let get = remote.start_get(0, buffer);"
);

refused!(
    ASharedSliceCannotBeWritten, "E0277",
    wrong: "let buffer = std::sync::Arc::<[u8]>::from([0; 8]);",
    right: "let buffer = Vec::<u8>::from([0; 8]);",
    "let get = remote.start_get(0, buffer);"
);

refused!(
    APeerCannotFillATypeWithInvalidValues, "E0277",
    wrong: "let mut buffer = [false; 8];",
    right: "let mut buffer = [0u8; 8];",
    "remote.get(0, &mut buffer)?;"
);

refused!(
    ARegionIsNoSlice, "E0308",
    wrong: "let memory = context.region(8, Access::WRITE)?;",
    right: "let memory = context.buf(8)?;",
    "let bytes: &[u8] = &memory;"
);

refused!(
    AWorkerCannotMoveToAnotherThread, "E0277",
    wrong: "let worker = context.worker()?;",
    right: "let worker = context.shared_worker()?;",
    "std::thread::spawn(move || drop(worker));"
);

refused!(
    AWorkerCannotBeLentToAnotherThread, "E0277",
    wrong: "let worker = context.worker()?;",
    right: "let worker = context.shared_worker()?;",
    "std::thread::scope(|scope| drop(scope.spawn(|| worker.progress())));"
);

refused!(
    ASharedWorkerKeepsOnlyWhatMayCrossThreads, "E0277",
    wrong: "let worker = context.shared_worker()?;",
    right: "let worker = context.worker()?;",
    "let count = std::rc::Rc::new(0); worker.on_message(1, move |_| drop(count.clone()))?;"
);

/// A case for each handle that is `Send` only if its worker is shared.
macro_rules! stays {
    ($($name:ident: $line:literal,)*) => {$(
        refused!(
            $name, "E0277",
            wrong: "type M = Local; fn crosses<T: Send>() {}",
            right: "type M = Shared; fn crosses<T: Send>() {}",
            $line
        );
    )*};
}

stays! {
    AnEndpointStaysOnItsThread: "crosses::<Endpoint<M>>();",
    AListenerStaysOnItsThread: "crosses::<Listener<M>>();",
    AMessageStaysOnItsThread: "crosses::<Message<M>>();",
    ARemoteRegionStaysOnItsThread: "crosses::<RemoteRegion<M>>();",
    ARequestStaysOnItsThread: "crosses::<Request<Vec<u8>, M>>();",
}
