/* What the two halves of the mock share. Python reads and writes these through ctypes. */
#pragma once

/* Whether copies, fills and collectives move data. Without, the card's memory is never touched. */
extern int mock_moves_data;

/* Each is a running total for this process. */
extern long mock_launches;        /* kernels, fills, and copies within the card */
extern long mock_syncs;           /* times that the host would wait for the card */
extern long mock_pageable_copies; /* copies to or from memory that is not pinned, which hold the host up */
extern long mock_collectives;

#define COUNT(counter, amount) __atomic_fetch_add(&(counter), (amount), __ATOMIC_RELAXED)
