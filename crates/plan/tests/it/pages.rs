//! Rule 5 for the cache: a launch may not append where it reads ahead.

use soliton_conformance::Shape;
use soliton_graph::TokenId;
use soliton_plan::{DecodeRow, Launch, PageId, PlanError, StateId};

/// The page that is refused, if any. Each row is its position, its first appended position and its page table.
fn refused(window: Option<usize>, steps: usize, rows: &[(usize, usize, &[u32])]) -> Option<u32> {
    let tables: Vec<Vec<_>> = rows.iter().map(|(.., pages)| pages.iter().copied().map(PageId).collect()).collect();
    let row = |index: usize| DecodeRow {
        settled: rows[index].1,
        ..DecodeRow::new(TokenId(0), rows[index].0, &tables[index], StateId(0))
    };
    let rows: Vec<_> = (0..rows.len()).map(row).collect();
    match (Launch { rows: &rows, steps }).verify_pages(&Shape { window, ..Shape::small() }.model().graph) {
        Ok(()) => None,
        Err(PlanError::Page { page, .. }) => Some(page.0),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_windows_page_may_be_used_again_only_once_the_launch_starts_beyond_it() {
    let ring: &[u32] = &[7, 8, 7];
    // The query at 126 sees position 63, in the page that the third step would append to.
    assert_eq!(refused(Some(64), 2, &[(126, 126, ring)]), None);
    assert_eq!(refused(Some(64), 3, &[(126, 126, ring)]), Some(7));
    assert_eq!(refused(Some(64), 3, &[(127, 127, ring)]), None);
    assert_eq!(refused(None, 3, &[(127, 127, ring)]), Some(7));
}

#[test]
fn rows_may_share_a_prefix_or_a_sequence_but_may_not_write_what_another_reads() {
    assert_eq!(refused(None, 8, &[(64, 64, &[1, 2]), (70, 70, &[1, 3])]), None);
    assert_eq!(refused(None, 1, &[(63, 63, &[1, 2]), (64, 63, &[1, 2])]), None);
    assert_eq!(refused(None, 1, &[(63, 63, &[1, 2]), (70, 70, &[1, 3])]), Some(1));
}
