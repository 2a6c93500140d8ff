use super::*;

const CLEAN: &str = "submit_seconds,user,gpus,run_seconds,limit_seconds\n0,ada,6,100,100\n1,bo,8,10.5,\n2,cy,1,50,60\n";

fn starts(trace: &str, policy: Policy) -> Vec<Option<u64>> {
    let policy = Policy { half_life: Duration::from_secs(3600), ..policy };
    run(&read(trace.as_bytes()).unwrap(), 8, policy)
        .unwrap()
        .into_iter()
        .map(|start| Some(start.ok()?.as_secs()))
        .collect()
}

#[test]
fn a_trace_saved_by_a_spreadsheet_reads_as_a_clean_one() {
    let without_lines =
        |bytes: &[u8]| Vec::from_iter(read(bytes).unwrap().into_iter().map(|job| Job { line: 0, ..job }));
    let german = "sep=;\r\nNote;Limit_Seconds; USER ;gpus;run_seconds;submit_seconds\r\n\"a;b\";100;ada;6,0;1E+02;0\r\n\r\n;;;;;\r\n;;bo;8;10,5;1\r\nx;60;\"cy\";1;50;2";
    let wide: Vec<u8> =
        format!("\u{feff}{}", CLEAN.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [german.as_bytes(), format!("\u{feff}\r{}", CLEAN.replace('\n', "\r")).as_bytes(), &wide] {
        assert_eq!(without_lines(saved), without_lines(CLEAN.as_bytes()));
    }
}

#[test]
fn an_unreadable_trace_is_refused_with_its_line_and_column() {
    for (trace, cause) in [
        (String::new(), "it is empty"),
        (CLEAN.replace("gpus", "cards"), "no column gpus"),
        (CLEAN.replace("10.5", "soon"), "line 3: run_seconds is \"soon\""),
        (CLEAN.replace("2,cy", "-2,cy"), "line 4: submit_seconds is \"-2\""),
        (CLEAN.replace("ada,6", "ada,1.5"), "line 2: gpus is \"1.5\""),
        (CLEAN.replace(',', ";").replace("10.5", "1.200"), "line 3: run_seconds is \"1.200\", which may be thousands"),
        (CLEAN.replace(',', "\t").replace("10.5", "1,200"), "line 3: run_seconds is \"1,200\", which may be thousands"),
    ] {
        let error = format!("{:#}", read(trace.as_bytes()).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    assert!(
        run(&read(CLEAN.as_bytes()).unwrap(), 7, Policy::default())
            .unwrap_err()
            .to_string()
            .contains("line 3 needs 8 GPUs")
    );
}

#[test]
fn the_settings_decide_the_starts() {
    assert_eq!(starts(CLEAN, Policy::default()), [Some(0), Some(100), Some(110)]);
    assert_eq!(starts(CLEAN, Policy { backfill: true, ..Policy::default() }), [Some(0), Some(100), Some(2)]);
    assert_eq!(starts(CLEAN, Policy { max_gpus: Some(6), ..Policy::default() }), [Some(0), None, Some(2)]);
}

#[test]
fn a_job_that_ran_beyond_its_limit_keeps_its_gpus_for_that_long() {
    let trace = "submit_seconds,user,gpus,run_seconds,limit_seconds\n0,ada,8,100,10\n50,bo,1,1,1\n99.999,cy,1,1,1\n";
    assert_eq!(starts(trace, Policy::default()), [Some(0), Some(100), Some(100)]);
}
